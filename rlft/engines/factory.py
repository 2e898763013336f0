"""Build the engine that the options ask for. An engine is imported only when it is used."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlft.arguments.rlhf import RLHFArguments
from rlft.data import PromptSet
from rlft.engines.engine import Engine, Weights
from rlft.engines.remote.connection import connect
from rlft.engines.requirements import require
from rlft.engines.vllm.settings import check_vllm_context
from rlft.errors import UserError
from rlft.model.layers import rope_switch
from rlft.model.quantised import stored_quantisation
from rlft.runtime.mesh import Mesh

logger = logging.getLogger(__name__)


def check_engine(
    args: RLHFArguments, config: PreTrainedConfig, prompts: Sequence[PromptSet | None], max_prompt_length: int
) -> int:
    """Fail before any weights are loaded if the engine cannot be used. Returns the `max_length` of `make_engine`."""
    completion = args.sampling.max_completion_length

    def needed(context: int) -> int:
        """Prompts are tokenised only where a cheap bound leaves a doubt that they fit."""
        if args.turns.enabled:  # any trajectory may grow to the limit
            return completion + max_prompt_length
        return completion + max(part.most_tokens(context - completion) for part in prompts if part)

    if args.engine.mode == "embedded":
        return 0  # it sizes itself for each batch
    if stored_quantisation(config):
        raise UserError(
            f"{args.model.model} is saved quantised, and vLLM and LMDeploy cannot update such weights. "
            "Give the unquantised model with --quant_method bnb, or use the embedded engine."
        )
    if (switch := rope_switch(config)) and (longest := needed(switch)) > switch:
        raise UserError(
            f"This model's LongRoPE changes its factors after {switch} tokens, which vLLM and LMDeploy cannot do "
            f"within a sequence, and a prompt and its completion may need {longest}. Lower --max_length or "
            "--max_completion_length, or use the embedded engine."
        )
    if args.engine.mode == "colocate":
        require("vllm")
        if args.batch.world_size % (sharing := args.engine.vllm_tensor_parallel_size):
            raise UserError(
                f"--vllm_tensor_parallel_size {sharing} must divide the number of training processes, which is "
                f"{args.batch.world_size}. Set NPROC_PER_NODE to a multiple of it."
            )
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        limit = (args.engine.vllm_engine_kwargs or {}).get("max_model_len") or args.engine.vllm_max_model_len
        check_vllm_context(config, limit or 0, "Give")
        return needed(min(filter(None, (context, switch, args.engine.vllm_max_model_len, completion + 4096))))

    logger.info("Waiting for %s", ", ".join(args.engine.server_urls))
    infos = {}
    for server in connect(args.engine):
        with closing(server):
            infos[server] = server.meet(config)
    max_length = needed(min(filter(None, (switch, *(info.max_length for info in infos.values())))))
    for server, info in infos.items():
        server.check_context(info, max_length)
        if Path(info.model).name != Path(args.model.model).name:
            logger.warning("%s was started with %s, whose weights this run replaces.", server.url, info.model)
    return max_length


def make_engine(
    args: RLHFArguments, weights: Weights, tokenizer: PreTrainedTokenizerBase, max_length: int, mesh: Mesh
) -> Engine:
    """`max_length` is the longest prompt plus completion that the run may need."""
    if args.engine.mode == "embedded":
        from rlft.engines.embedded import EmbeddedEngine

        return EmbeddedEngine(weights.module, tokenizer, mesh)
    if weights.breaks_tie:
        raise UserError(
            "This model's head and embedding share a weight, so vLLM and LMDeploy cannot adapt one alone. "
            "Take the embedding out of --target_modules, or use the embedded engine."
        )
    if args.engine.mode == "colocate":
        from rlft.engines.vllm.colocated import ColocatedEngine

        return ColocatedEngine(args, weights, tokenizer, max_length, mesh)
    from rlft.engines.remote.engine import RemoteEngine

    return RemoteEngine(args.engine, weights, tokenizer, max_length, mesh)
