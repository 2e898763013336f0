"""How the model and the optimizer are spread over the processes of a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rlft.arguments.fields import Arguments, option
from rlft.arguments.world import world_size


@dataclass(frozen=True)
class Layout:
    """DDP, unless `sharded`."""

    sharded: bool = False  # FSDP2: each rank keeps a slice of the weights, gradients and optimizer state
    offload: bool = False  # those slices are in host memory
    stays_gathered: bool = False  # a layer's whole weights are kept from its forward to its backward pass

    def describe(self, ranks: int) -> str:
        if not self.sharded:
            return "DDP" if ranks > 1 else "one process"
        notes = ["CPU offload"] * self.offload + ["weights gathered for a whole micro-batch"] * self.stays_gathered
        return "FSDP2" + (f" with {' and '.join(notes)}" if notes else "")


class LayoutArguments(Arguments):
    """Several devices"""

    ddp_timeout: int = option(3600, "Seconds that a process waits for the others before it gives up.", at_least=1)
    fsdp: bool = option(False, "Shard the weights, gradients and optimizer over the devices with FSDP2. Default: DDP.")
    fsdp_offload: bool = option(False, "Use FSDP2 with the shards in host memory. It also works with one GPU.")
    deepspeed: Literal["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"] | None = option(
        None, "Use the layout that matches this ms-swift preset. DeepSpeed itself is not used."
    )

    def layout(self, ranks: int, lora: bool) -> Layout:
        preset = self.deepspeed or ""
        offload = self.fsdp_offload or preset.endswith("_offload")
        whole_weights = preset.startswith(("zero1", "zero2"))
        # ZeRO 1 and 2 shard only what trains, which for an adapter is next to nothing.
        wanted = self.fsdp or preset == "zero3" or (whole_weights and not lora)
        return Layout(True, offload, whole_weights) if offload or (wanted and ranks > 1) else Layout()

    def notices(self) -> Iterator[str]:
        if self.fsdp and not self.fsdp_offload and world_size() == 1:
            yield "--fsdp has no effect in one process. Set NPROC_PER_NODE, or use --fsdp_offload true."

    def problems(self) -> Iterator[str]:
        if self.deepspeed and (self.fsdp or self.fsdp_offload):
            yield f"--deepspeed and --{'fsdp' if self.fsdp else 'fsdp_offload'} both choose the layout. Keep one."


class DistributedArguments(LayoutArguments):
    """Several devices"""

    batch_devices: int | None = option(
        None,
        "The number of devices that per_device_train_batch_size is multiplied by. "
        "Default: those of the run, or of the run that is resumed.",
        at_least=1,
    )
