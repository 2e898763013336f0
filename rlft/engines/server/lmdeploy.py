"""LMDeploy's PyTorch engine and OpenAI routes, behind rlft's routes and guard.

LMDeploy's own launcher takes no middleware, and its own weight route unpickles, so the app is put together here. The
engine runs in this process, on one GPU, without a prefix cache.
"""

from contextlib import aclosing
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from lmdeploy.messages import GenerationConfig, PytorchEngineConfig, ResponseType
from lmdeploy.pytorch.weight_loader.model_weight_loader import ModelWeightLoader, process_weights_after_loading
from lmdeploy.serve.core import AsyncEngine
from lmdeploy.serve.openai import api_server
from lmdeploy.serve.parsers import validate_parser_names
from lmdeploy.utils import get_logger
from transformers import AutoConfig, AutoTokenizer

from rlft.arguments.deploy import DeployArguments
from rlft.engines.engine import Completion, Request
from rlft.engines.server.protocol import Handle
from rlft.engines.server.routes import Server
from rlft.engines.server.staging import Staging
from rlft.engines.server.tools import template_and_parser
from rlft.errors import RunError, UserError

STALL_SECONDS = 60


def serve(args: DeployArguments) -> None:
    if not torch.cuda.is_available():
        raise UserError("LMDeploy needs a CUDA GPU, and this machine shows none.")
    source = {"revision": args.model.model_revision, "trust_remote_code": args.model.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(args.model.model, **source)
        tokenizer = AutoTokenizer.from_pretrained(args.model.model, mistral_format=False, **source)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load --model {args.model.model}: {error}") from error
    template, parser = template_and_parser(args, tokenizer)
    try:
        validate_parser_names(None, parser)
    except ValueError as error:
        raise UserError(f"--tool_call_parser: {error}") from error
    get_logger("lmdeploy").setLevel("WARNING")  # below that it logs every request
    try:
        engine = _start_engine(args)
    except Exception as error:
        raise RunError(f"LMDeploy failed to start: {type(error).__name__}: {error}") from error
    tokenizer.chat_template = template
    backend = ServedLmdeploy(engine, config.get_text_config().vocab_size)
    server = Server(args, config, backend, _openai_app(args, engine, tokenizer, parser), parses_tools=bool(parser))
    tls: dict[str, Any] = {"ssl_keyfile": args.ssl_keyfile, "ssl_certfile": args.ssl_certfile}
    uvicorn.run(server, host=args.host, port=args.port, access_log=False, timeout_graceful_shutdown=5, **tls)


def _start_engine(args: DeployArguments) -> AsyncEngine:
    config = PytorchEngineConfig(
        dtype=args.model.torch_dtype or "auto",
        revision=args.model.model_revision,
        session_len=args.backend.lmdeploy_session_len,
        cache_max_entry_count=args.backend.lmdeploy_cache_max_entry_count,
        distributed_executor_backend="uni",
        enable_prefix_caching=False,
        enable_metrics=False,
        logprobs_mode="raw_logprobs",
    )
    return AsyncEngine(args.model.model, args.name, "pytorch", config, trust_remote_code=args.model.trust_remote_code)


def _openai_app(args: DeployArguments, engine: AsyncEngine, tokenizer: Any, tool_parser: str | None) -> FastAPI:
    def render(messages: str | list[dict], **variables: Any) -> str:
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        given = {name: value for name, value in variables.items() if value is not None}
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **given)

    engine.chat_template.messages2prompt = render
    context = api_server.ServerContext()
    context.async_engine = engine
    context.default_gen_config = api_server.resolve_default_gen_config(
        "auto", args.model.model, args.model.trust_remote_code
    )
    api_server.set_parsers(context, tool_parser_name=tool_parser)
    app = FastAPI(lifespan=api_server.create_lifespan_handler(engine.backend_config, engine, context))
    app.include_router(api_server.create_openai_router(context))
    app.include_router(api_server.create_responses_router(context))
    app.add_exception_handler(api_server.RequestValidationError, api_server.validation_exception_handler)
    return app


class ServedLmdeploy:
    max_lora_rank = 0

    def __init__(self, engine: AsyncEngine, vocabulary: int) -> None:
        self.engine, self.agent, self.vocabulary = engine, engine.engine.executor.model_agent, vocabulary
        self.max_length: int = engine.engine.max_session_len
        self.temperature = 1.0
        self.staging: Staging | None = None
        # LMDeploy reports log-probs before the temperature, in the precision of the logits that it is given.
        sample = self.agent.async_sampling_logits
        self.agent.async_sampling_logits = lambda logits, *rest: sample(logits.float() / self.temperature, *rest)

    async def ping(self) -> None:
        health = await self.engine.health_probe(scheduler_stall_timeout=STALL_SECONDS)
        if health["status"] != "healthy":
            raise RuntimeError(health["message"])

    async def set_temperature(self, temperature: float) -> None:
        self.temperature = temperature

    async def attach(self, handle: Handle) -> None:
        old, self.staging = self.staging, None
        if old:
            old.close()
        self.staging = Staging(handle, pin=True)

    async def load(self) -> None:
        assert self.staging
        model = self.agent.patched_model.get_model()
        torch.cuda.synchronize()  # the engine computes one step ahead, on a stream of its own
        with self.agent.all_context():
            addresses = [parameter.data_ptr() for parameter in model.parameters()]
            tensors = ((name, tensor.cuda(non_blocking=True)) for name, tensor in self.staging.tensors.items())
            model.load_weights(ModelWeightLoader._rename_weights_iterator(tensors, model))
            process_weights_after_loading(model)
        torch.cuda.synchronize()
        if addresses != [parameter.data_ptr() for parameter in model.parameters()]:
            self.agent.reset_graph_runner()  # its CUDA graphs would read the old weights

    async def complete(self, request: Request, adapter: bool) -> Completion:
        sampling = request.sampling
        config = GenerationConfig(
            do_sample=True,
            random_seed=request.seed,
            max_new_tokens=sampling.max_tokens,
            temperature=1.0,  # the logits are divided already
            top_p=sampling.top_p,
            top_k=min(sampling.top_k, self.vocabulary) if sampling.temperature else 1,
            stop_token_ids=list(sampling.stop_token_ids),
            logprobs=1,  # the fewest that it returns, besides the sampled token's
        )
        # Below the engine's `generate`, which detokenises, drops the stop token and adds stop tokens of its own.
        session, status = self.engine.session_mgr.get(), None
        token_ids: list[int] = []
        logprobs: list[dict[int, float]] = []
        try:
            async with session.request_handle() as handle:
                steps = handle.async_stream_infer(session.session_id, list(request.prefix.token_ids), gen_config=config)
                async with aclosing(steps):
                    async for step in steps:
                        status = step.status
                        token_ids += step.token_ids
                        logprobs += step.logprobs or []
        finally:
            self.engine.session_mgr.remove(session)
        if status != ResponseType.FINISH:
            raise RuntimeError(f"LMDeploy ended a completion with {status}.")
        sampled = [candidates[token] for token, candidates in zip(token_ids, logprobs, strict=True)]
        return Completion(token_ids, sampled, "stop" if token_ids[-1] in sampling.stop_token_ids else "length")
