import os
import re
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch
from checkpoint import trainings
from harness import PRELUDE, needs_fsdp2
from loader import warm

import unhang
from unhang.checkpoint import directory
from unhang.checkpoint.rescue import ring

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def struck(job, call):
    """The step that the last attempt resumed from, and all that was said."""
    job.write(f"""
        import shutil
        sys.path.append({str(Path(__file__).parents[1])!r})
        from checkpoint.rescues import Training, check
        {call}
    """, PRELUDE)  # fmt: skip
    result = warm.run(job)
    assert result.returncode == 0, result.stderr[-5000:]
    resumed = re.findall(r"resuming from .*step-0*(\d+)", result.stderr)
    return int(resumed[-1]), result.stderr


@pytest.mark.parametrize(
    ("training", "fault", "step"),
    [
        ("workers=2", "1, 8, 'forward'", 7),
        ("", "0, 9, 'top'", 8),  # The survivor has stepped the epoch's scheduler since.
        ("", "0, 9, 'update'", 9),  # Rank 0's buffers count, and only its early record has them.
        ("", "1, 7, 'bottom'", 7),
        ("", "0, 7, 'update', how='raise'", 7),
        ("", "1, 10, 'bottom'", 10),  # The survivor is in a save.
        ("accumulates=2", "0, 10, 'forward'", 8),
        ("accumulates=2", "0, 8, 'backward'", 8),
        ("notes='loss'", "1, 8, 'forward'", 7),
        ("ranks=1", "0, 8, 'backward', how='raise'", 7),
    ],
)
def test_the_last_completed_step_is_an_ordinary_checkpoint(job, training, fault, step):
    resumed, _ = struck(job, f"check(Training({training}), {fault})")
    assert resumed == step and f"step-{step:08}" in job.out


@pytest.mark.parametrize(
    ("training", "fault", "reason"),
    [
        ("notes='loss'", "1, 8, 'update'", "rank 1 did not finish that step, and its notes"),
        ("ranks=1", "0, 8, 'update', how='raise'", "in the middle of an update"),
        ("wrap='none'", "0, 8, 'top', how='raise'", "is not the same on all ranks"),
        pytest.param("wrap='fsdp'", "1, 8, 'top'", "the state is sharded", marks=needs_fsdp2),
    ],
)
def test_what_cannot_be_shown_whole_is_dropped(job, training, fault, reason):
    resumed, said = struck(job, f"check(Training({training}), {fault})")
    assert resumed == 5 and reason in said


def test_on_several_nodes_the_next_load_joins_the_records(job):
    resumed, said = struck(job, "check(Training(nodes=True), 0, 8, 'update')")
    assert resumed == 8 and "saved the weights of step 8" in said and "Rank 0 had not run" in said
    assert list(job.folder.glob("*/shm-*/*")) == []


def test_a_record_that_is_gone_with_its_node_drops_the_rescue(job):
    lose = "between=lambda: shutil.rmtree('struck/shm-1')"
    resumed, said = struck(job, f"check(Training(nodes=True), 1, 8, 'top', {lose})")
    assert resumed == 5 and said.count("the record of rank 1 is gone with its node") == 1


@hypothesis.settings(  # Shrinking would take minutes.
    max_examples=max(30, hypothesis.settings().max_examples // 20),
    phases=[hypothesis.Phase.generate],
)
@hypothesis.given(trainings.trainings(["own"]))
def test_a_rescued_training_ends_as_an_undisturbed_one(training):
    with tempfile.TemporaryDirectory() as folder:
        trainings.check_rescue(training, folder)


class Job:
    def __init__(self, folder, model=None, **things):
        self.folder, self.model = folder, model or torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.checkpointer = unhang.Checkpointer(
            folder, every=99, rescue=True, model=self.model, optimizer=self.optimizer, **things
        )

    def step(self, clears=True):
        if clears:
            self.optimizer.zero_grad()
        self.model(torch.ones(2)).sum().backward()
        self.optimizer.step()
        self.checkpointer.step()

    def fail(self, steps=3, after=lambda: None, **options):
        with pytest.raises(ZeroDivisionError):
            for _ in self.checkpointer.epochs(1):
                for _ in range(steps):
                    self.step(**options)
                after()
                divmod(1, 0)
        return [name.step for name in directory.names_in(self.folder)]


@pytest.mark.parametrize("through_data", [False, True])
def test_weights_that_have_changed_since_the_step_are_not_saved(tmp_path, caplog, through_data):
    job = Job(tmp_path)
    weight = job.model.weight.data if through_data else job.model.weight.detach()
    assert job.fail(after=weight.zero_) == []
    assert caplog.text.count("the weights have changed since that step") == 1


def test_weights_that_are_not_finite_are_not_saved(tmp_path, caplog):
    job = Job(tmp_path)
    job.model.bias.data.fill_(torch.nan)
    assert job.fail() == [] and "model.bias is not finite" in caplog.text


def test_gradients_that_carry_over_turn_it_off(tmp_path, caplog):
    assert Job(tmp_path).fail(clears=False) == []
    assert caplog.text.count("the gradients are not cleared") == 1


def test_a_state_that_raises_turns_it_off_and_the_job_goes_on(tmp_path, caplog):
    notes = {}
    job = Job(tmp_path, notes=notes)
    job.step()
    notes["function"] = lambda: None
    job.step()
    job.step()
    assert caplog.text.count("rescue is off") == 1 and job.checkpointer.steps == 3


def test_a_full_dev_shm_turns_it_off(tmp_path, caplog, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert Job(tmp_path).fail() == [] and "No space left" in caplog.text
    assert list(ring.FOLDER.glob(ring.prefix_for(tmp_path) + "*")) == []


def test_a_scaler_an_average_and_a_constant_mask_come_back(tmp_path):
    def made():
        model = torch.nn.Linear(2, 1)
        model.register_buffer("mask", torch.full((200, 200), -torch.inf))
        scaler, average = torch.amp.GradScaler("cpu"), {"weight": torch.zeros(200, 200)}
        return Job(tmp_path, model, scaler=scaler, average=average), scaler, average["weight"]

    job, scaler, average = made()
    with pytest.raises(ZeroDivisionError):
        for _ in job.checkpointer.epochs(1):
            while 1 / (3 - job.checkpointer.steps):
                job.optimizer.zero_grad()
                scaler.scale(job.model(torch.ones(2)).sum()).backward()
                scaler.step(job.optimizer)
                scaler.update()
                average += 1
                job.checkpointer.step()
    job, resumed, average = made()
    assert job.checkpointer.load() == 3 and average.eq(3).all()
    assert resumed.state_dict() == scaler.state_dict()


def test_a_break_is_no_failure_and_nothing_of_ours_stays(tmp_path):
    job = Job(tmp_path)
    for _ in job.checkpointer.epochs(1):
        job.step()
        break
    assert os.listdir(tmp_path) == [] and signal.set_wakeup_fd(-1) == -1
    assert not job.model.weight._backward_hooks and not job.optimizer._optimizer_step_pre_hooks


def test_a_job_that_goes_on_after_its_rescue_keeps_its_folder(tmp_path):
    job = Job(tmp_path)
    assert job.fail() == [3]
    assert job.fail() == [6, 3]
    job.step()
    job.checkpointer.save()
    job.checkpointer.close()


def test_a_rescue_that_was_cut_short_is_named_and_removed(tmp_path, caplog):
    (tmp_path / ".rescue-7-6-abc.draft").mkdir()
    assert Job(tmp_path).checkpointer.load() == 0
    assert "the rescue of step 7 is dropped" in caplog.text and os.listdir(tmp_path) == []


def test_a_rescue_that_is_no_bool_is_part_of_the_state(tmp_path):
    unhang.Checkpointer(tmp_path, rescue={"kept": 1}).save()
    unhang.Checkpointer(tmp_path, rescue=(loaded := {})).load()
    assert loaded == {"kept": 1}


def test_sigterm_rescues_while_the_main_thread_is_in_native_code(job):
    job.write("""
        import unhang
        model = torch.nn.Linear(2, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpointer = unhang.Checkpointer("saved", rescue=True, model=model, optimizer=optimizer)
        for _ in range(3):
            optimizer.zero_grad(); model(torch.ones(2)).sum().backward(); optimizer.step()
            checkpointer.step()
        mutex, libc, main = ctypes.create_string_buffer(64), ctypes.CDLL(None), threading.get_ident()
        def end():
            while not mutex.raw.startswith(b"\\2"): time.sleep(0.01)
            signal.pthread_kill(main, signal.SIGTERM)
            while not os.path.exists("saved/step-00000003"): time.sleep(0.01)
            os._exit(0)
        threading.Thread(target=end).start()
        libc.pthread_mutex_lock(mutex); libc.pthread_mutex_lock(mutex)
    """)  # noqa: E501
    assert warm.run(job).returncode == 0


@pytest.mark.parametrize("in_place", [False, True])
def test_a_momentum_encoder_that_is_a_step_ahead_is_not_saved(tmp_path, in_place):
    key = torch.nn.Linear(2, 1).requires_grad_(False)

    def follow():
        key.weight.data = key.weight.data.add_(1) if in_place else key.weight.data + 1

    assert Job(tmp_path, key=key).fail(after=follow) == []


def test_turning_off_inside_the_optimizers_step_leaves_its_other_hooks_alone(tmp_path, caplog):
    job = Job(tmp_path, queue=(queue := torch.zeros(200, 200)))
    job.optimizer.register_step_pre_hook(lambda *_: None)
    for _ in range(3):
        queue += 1
        job.step()
    assert caplog.text.count("changes outside the optimizer's step") == 1


def test_an_optimizer_that_takes_no_hooks_turns_it_off(tmp_path, caplog):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self):
            self.param_groups, self.state = [], {}

        def state_dict(self):
            return {"state": {}, "param_groups": []}

    assert Job(tmp_path, other=Wrapper()).fail() == [] and "Wrapper takes no hooks" in caplog.text


def test_ranks_go_on_together_after_one_has_turned_it_off(job):
    job.write("""
        import unhang
        def main(rank):
            model, notes = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), {}
            things = dict(model=model, optimizer=torch.optim.SGD(model.parameters()), notes=notes)
            checkpointer = unhang.Checkpointer("saved", rescue=True, **things)
            for step in range(6):
                model.zero_grad(); model(torch.ones(2)).sum().backward(); things["optimizer"].step()
                notes["text"] = "x" * 2**25 * (rank == 0 and step == 1)
                checkpointer.step()
                if step == 3: checkpointer.close()
        ranks(main)
    """)
    result = warm.run(job)
    assert result.returncode == 0 and result.stderr.count("rescue is off") == 1, result.stderr


def test_an_epoch_that_would_begin_again_turns_it_off(tmp_path, caplog):
    job = Job(tmp_path)
    things = {"model": job.model, "optimizer": job.optimizer}
    job.checkpointer = unhang.Checkpointer(tmp_path, rescue=True, **things)
    assert job.fail() == [] and caplog.text.count("the epoch would begin again") == 1
