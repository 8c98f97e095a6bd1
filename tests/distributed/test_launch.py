"""Jobs started by the Trainer itself, by torchrun, by SLURM and by Ray."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from tests.distributed.ranks import DEADLINE, LOOPBACK, ddp, free_port, on_ranks, run, succeed
from tests.kit import Tally, make_trainer, ones, weights_in
from truestep.callbacks import LambdaCallback
from truestep.plugins.environments import SLURMEnvironment
from truestep.utilities.exceptions import MisconfigurationException

SCRIPT = str(Path(__file__).with_name("script.py"))


@pytest.fixture
def start():
    """Start Python in a process group of its own, which is ended after the test."""
    started = []

    def python(*arguments, **environment):
        with open(f"out{len(started)}.txt", "w") as output:
            options = {"stdout": output, "stderr": output, "env": {**os.environ, **LOOPBACK, **environment}}
            started.append(subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options))
        return started[-1]

    yield python
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def output():
    return "\n".join(path.read_text() for path in Path().glob("out*.txt"))


def reports():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("?.json"))]


def wait_until(condition):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, output()
        time.sleep(0.1)


def all_ranks_are_gone():
    for path in Path().glob("*.pid"):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(path.read_text())).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_devices_start_their_ranks_under_truestep_run(start):
    job = start("-m", "truestep", "run", SCRIPT, "--library=lightning.pytorch", "--devices=2")
    assert job.wait(DEADLINE) == 0, output()
    assert reports() == [[8, 0, 2, 0, "truestep"]] * 2 and all_ranks_are_gone()


def test_a_killed_parent_leaves_no_orphan_and_nothing_listens_beyond_loopback(start):
    job = start(SCRIPT, "--devices=2", "--mishap=wait")
    wait_until(Path("mishap").exists)
    assert {each.laddr.ip.removeprefix("::ffff:") for each in psutil.Process(job.pid).net_connections()} == {
        "127.0.0.1"
    }
    job.kill()
    wait_until(all_ranks_are_gone)


def test_a_killed_rank_fails_the_job_and_the_last_checkpoint_is_whole(start):
    assert start(SCRIPT, "--devices=2", "--mishap=kill").wait(DEADLINE) == 1
    assert all_ranks_are_gone() and weights_in("saved") == [3]
    assert "Local rank 1 ended with status -9" in output()


def test_torchrun_with_two_agents_restarts_and_resumes(start):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    agent = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", *rendezvous]
    agents = [start(*agent, SCRIPT, "--mishap=raise") for _ in range(2)]
    assert [each.wait(DEADLINE) for each in agents] == [0, 0], output()
    assert reports() == [[8, 3, 2, node, "truestep"] for node in range(2)]


def srun(index):
    """What srun sets for two nodes with a task each."""
    values = {"JOB_ID": 41, "JOB_NAME": "train", "NTASKS": 2, "NNODES": 2, "STEP_ID": 0, "STEP_NODELIST": "127.0.0.1"}
    values |= {"PROCID": index, "NODEID": index, "LOCALID": 0}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"MASTER_ADDR": ""}


def slurm_task(warned):
    def warn(trainer, *_):
        if warned and (trainer.global_rank, trainer.global_step) == (1, 3):
            signal.raise_signal(signal.SIGUSR1)

    trainer, model = make_trainer(LambdaCallback(on_train_batch_end=warn), max_epochs=1), Tally()
    trainer.fit(model, ones(16))
    assert (model.w.item(), len(model.seen), trainer.num_nodes) == (8, 5, 2)


def test_slurm_saves_and_requeues_on_its_signal_and_the_job_carries_on(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" *.ckpt >> asked.txt\n')
    scontrol.chmod(0o755)
    outcome = run(slurm_task, 2, lambda index: {**srun(index), "PATH": str(tmp_path)}, warned=True)
    assert outcome.codes == [128 + signal.SIGUSR1] * 2, outcome.output
    assert Path("asked.txt").read_text() == "requeue 41 hpc_ckpt_41.ckpt\n"
    succeed(slurm_task, 2, srun, warned=False)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu7", "gpu7"), ("gpu[07-09,12],cpu1", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1-2]n[3,5].ib", "r1n3.ib")],
)
def test_slurms_first_node(nodes, first):
    assert SLURMEnvironment.resolve_root_node_address(nodes) == first


def test_arguments_that_contradict_the_launcher_are_refused():
    os.environ.update(srun(0))
    with pytest.raises(MisconfigurationException, match="needs 4 processes, but the launcher started 2"):
        make_trainer(devices=2, num_nodes=2)
    del os.environ["SLURM_STEP_ID"]
    with pytest.warns(UserWarning, match="srun python"):
        make_trainer()


@on_ranks(2)
def test_a_group_that_exists_is_joined_and_left_standing():
    dist.init_process_group(
        "gloo", f"file://{Path('store').absolute()}", rank=int(os.environ["LOCAL_RANK"]), world_size=2
    )
    for options in ({}, {"devices": 1, "strategy": "ddp"}):
        make_trainer(max_epochs=1, **options).fit(model := Tally(), ones(8))
        assert model.w.item() == 4
    dist.barrier()


def test_a_ray_torch_trainer(start, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    job = start(str(Path(SCRIPT).with_name("on_ray.py")), HOME=str(tmp_path))
    assert job.wait(DEADLINE) == 0, output()
    assert reports() == [[4, 2]] * 2


@on_ranks(2)
def test_a_group_that_was_destroyed_is_made_again():
    for _ in range(2):
        ddp(max_epochs=1).fit(model := Tally(), ones(8))
        dist.destroy_process_group()
        assert model.w.item() == 4
