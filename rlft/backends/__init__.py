"""What computes on the models, behind the protocol in backend.py."""
