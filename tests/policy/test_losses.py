import pytest
from simulation import Simulation

from unhang.evidence.facts import Evidence, Exit, Process, Progress
from unhang.supervise.policy import standby
from unhang.supervise.policy.standby import Interpreter
from unhang.supervise.policy.state import Kill, KillRanks, Loss, Rescue, Restart, Work

KILLED = Evidence((Process(rank=1, pid=11, trains=True, ending=Exit(signal="SIGKILL")),))
WORK = Work({1: 40}, has_worked=True)
DIED = {"has_failures": True, "failures": KILLED, "work": WORK}


def test_with_a_standby_the_restart_does_not_wait_for_torchrun():
    job = Simulation(restarts=1, standby=True).train(2).tick(loss=Loss(True), **DIED)
    assert job.times_of(Restart) == [job.now] and job.shown == ["process.killed"]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"restarts": 1}, {}),
        ({"restarts": 1, "standby": True}, {"loss": Loss(True, is_agent_the_command=False)}),
        ({"restarts": 1, "standby": True}, {"agent_would_restart": True}),
        ({"kill_after": 60}, {}),
    ],
)
def test_else_only_the_ranks_are_ended_and_torchrun_gives_the_exit_code(options, seen):
    job = Simulation(**options).train(2)
    began = job.now
    job.run(3, **{"loss": Loss(True), **DIED, **seen})
    assert job.times_of(KillRanks)[0] - began <= 1 and not job.times_of(Kill)


def test_nothing_is_ended_unasked_or_after_a_signal():
    assert not Simulation().train(2).run(60, loss=Loss(True), **DIED).times_of(KillRanks)
    job = Simulation(restarts=1).train(2)
    job.run(20, loss=Loss(True), signal=Exit(signal="SIGTERM"), **DIED)
    assert not job.times_of(KillRanks)


@pytest.mark.parametrize(("state", "is_ended"), [("working", False), ("stalled", True)])
def test_a_survivor_with_a_handler_of_its_own_may_finish_its_save(state, is_ended):
    job = Simulation(restarts=1, standby=True).train(2)
    job.progress = Progress(state)
    job.run(4, loss=Loss(True, are_others_done=False), **DIED)
    assert not job.times_of(KillRanks)
    job.run(20, loss=Loss(True, are_others_done=False), **DIED)
    assert bool(job.times_of(KillRanks)) is is_ended and not job.times_of(Kill)


def test_a_kill_waits_for_the_rescue_which_counts_as_a_checkpoint():
    job = Simulation(kill_after=5, restarts=1).train(2)
    while not job.times_of(Rescue):
        job.tick(rescue="ready")
    assert not job.run(100, rescue="saving").times_of(Kill)
    job.tick(work=Work({0: 8}, True, (job.now, 8)))
    assert job.times_of(Kill) == [job.now] and job.state.attempts[0].has_newer_checkpoint


@pytest.mark.parametrize(("state", "seconds"), [("ready", 1), ("saving", 300)])
def test_it_does_not_wait_for_ever(state, seconds):
    job = Simulation(kill_after=5).train(2).run(400, rescue=state)
    assert job.times_of(Kill)[0] - job.times_of(Rescue)[0] == seconds


def imports(*names, **obstacles):
    return tuple({"name": n, "obstacle": obstacles.get(n, ""), "program": ""} for n in names)


def test_imports_stop_at_the_first_that_cannot_be_made_ahead():
    mine = {"name": "yaml", "obstacle": "", "program": "trainer"}
    ranks = (
        Interpreter({}, imports("numpy", "cupy", "torch", cupy="it starts CUDA")),
        Interpreter({}, imports("numpy", "trainer.model", "torch")),
        Interpreter({}, imports("cv2", "torch")),
    )
    plan, obstacles = standby.plan(Interpreter({}, (mine,), ranks), {"cv2": "it raised"})
    names = [[each["name"] for each in it["imports"]] for it in (plan, *plan["children"])]
    assert names == [["yaml"], ["numpy"], ["numpy"], []]
    assert list(obstacles) == ["cupy", "trainer.model", "cv2"]


@pytest.mark.parametrize(
    ("words", "arguments", "expected"),
    [
        ("python a.py", "python a.py", True),
        ("torchrun a.py", "/env/python /env/torchrun a.py", True),
        ("python a.py", "/real/python a.py", False),  # A wrapper by that name has run.
        ("bash run.sh", "python a.py", False),
        ("env A=1 python a.py", "python a.py", False),
    ],
)
def test_only_python_itself_is_started_ahead(words, arguments, expected):
    root, command = Interpreter({"arguments": arguments.split()}), words.split()
    assert standby.is_the_command(root, command, f"/env/{command[0]}") is expected
