import pytest

from rlft.arguments.offline import SFTArguments
from rlft.checkpoints.jobs import parse_job
from rlft.run.stopping import resume_command


@pytest.mark.parametrize(("machines", "launch"), [(1, "NPROC_PER_NODE=4 rlft sft "), (2, "NPROC_PER_NODE=2 NNODES=2 ")])
def test_the_command_has_torchruns_layout_whatever_vllm_wrote(machines, launch, tmp_path, monkeypatch):
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    args = parse_job(SFTArguments, {"model": str(tmp_path), "dataset": str(data)})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in dict(LOCAL_RANK=0, WORLD_SIZE=4, GROUP_WORLD_SIZE=machines, LOCAL_WORLD_SIZE=1).items():
        monkeypatch.setenv(name, str(value))
    assert resume_command(args, tmp_path / "checkpoint-1").startswith(launch)
