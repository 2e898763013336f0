"""`rlft deploy`: an engine's own OpenAI-compatible server, which also takes a trainer's weights."""

import socket
from importlib import import_module

from rlft.arguments.deploy import DeployArguments
from rlft.console import log_to_terminal
from rlft.engines.requirements import require
from rlft.errors import UserError

_SERVERS = {"vllm": "rlft.engines.vllm.server", "lmdeploy": "rlft.engines.server.lmdeploy"}


def run(args: DeployArguments) -> None:
    log_to_terminal()
    require(args.infer_backend)
    try:  # an engine would find out only after loading the model, or share the port with another server
        family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
        socket.create_server((args.host, args.port), family=family).close()
    except OSError as error:
        raise UserError(f"Cannot listen there: {error.strerror}. Choose another --host or --port.") from None
    import_module(_SERVERS[args.infer_backend]).serve(args)
