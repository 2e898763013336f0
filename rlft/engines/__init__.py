"""The engines that sample, behind the protocol in engine.py."""
