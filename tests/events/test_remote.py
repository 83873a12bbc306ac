"""Remote log directories, against moto's S3 server on loopback."""

import os
import re
import subprocess
import sys
import threading
import uuid

import fsspec
import pytest

import tb_layerview as lv
from tb_layerview._core import marks
from tb_layerview._events.storage import locate
from tb_layerview._session import resuming
from tb_layerview._writing import writer
from tests.serving import command_without, eventually, tensorboard

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def requests_log(tmp_path_factory):
    return tmp_path_factory.mktemp("s3") / "log"


@pytest.fixture(scope="module")
def s3(requests_log):
    """The environment names only this server, so no client looks for credentials or hosts elsewhere."""
    with requests_log.open("w") as output, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "FSSPEC_", "S3_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }.items():
            patch.setenv(name, value)
        command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", "--port=0"]
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            endpoint = eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", requests_log.read_text()))[0]
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            patch.setenv("S3_ENDPOINT", endpoint)  # TensorBoard reads this one.
            yield fsspec.filesystem("s3", use_listings_cache=False)
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    return f"s3://{name}"


def train(rec, steps):
    for step in steps:
        rec.log_scalars({"loss": float(step)}, step=step)
        rec.log_tensors({"w": [float(step)]}, step=step)


def test_a_run_is_written_resumed_and_read(bucket):
    with lv.Recorder(f"{bucket}/logs/é run/", config={"lr": 1}) as rec:
        train(rec, range(6))
    with lv.Recorder(f"{bucket}/logs/é run", initial_step=3) as rec:
        train(rec, [4])
    lv.Recorder(f"{bucket}/logs/é run").close()
    runs = lv.read_runs(f"{bucket}/logs")
    assert list(runs) == ["é run", "é run (2)"]
    run = runs["é run"]
    assert (run.config, run.notes) == ({"lr": 1}, [])
    assert run.histograms("w").quantiles([0.5])[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert run.statistic("drift").values.tolist() == [0, 1, 2, 3, 4]
    assert "logs/é run" in lv.read_runs(bucket)


def test_a_resume_makes_no_more_requests_for_a_long_run(bucket, requests_log):
    def requests(name, uploads):
        with lv.Recorder(f"{bucket}/{name}") as rec:
            for step in range(1, uploads + 1):
                train(rec, [step])
                rec.flush()
        before = requests_log.read_text().count("HTTP/1.1")
        with lv.Recorder(f"{bucket}/{name}", resume="always") as rec:
            assert rec.step == uploads
            train(rec, [uploads + 1])
        count = requests_log.read_text().count("HTTP/1.1") - before
        assert lv.read_run(f"{bucket}/{name}").statistic("drift").values[-1] == uploads
        return count

    assert requests("long", 40) <= requests("short", 2) + 2 < 25


def test_a_checkpoint_is_found_however_far_back_it_lies():
    url = f"memory://{uuid.uuid4().hex}"
    with lv.Recorder(url) as rec:
        rec._session.writer.mark(marks.Iterations(0, 1000))
        for epoch in range(100):
            rec._session.writer.mark(marks.EpochEnd(10 * (epoch + 1), epoch))
            rec.flush()

    def step(**evidence):
        start = resuming.decide(locate(url), resuming.Request("auto", None), resuming.Evidence(**evidence))
        return start.step if start.continues else None

    assert [step(epoch=99), step(epoch=2), step(iterations=1500), step(epoch=101)] == [990, 20, 500, None]


@pytest.mark.parametrize("seconds_a_step", [0.1, 600])
def test_a_writer_is_noticed_between_its_uploads(bucket, monkeypatch, caplog, seconds_a_step):
    monkeypatch.setattr(writer, "REMOTE", writer.REMOTE._replace(interval=2.0))
    monkeypatch.setattr(writer, "LOCAL", writer.LOCAL._replace(interval=-1.0))  # It must not be the measure.
    done = threading.Event()

    def keep_training():
        while not first.step or not done.wait(seconds_a_step):
            first.step += 1
            first.log_scalars({"loss": 1.0})

    with lv.Recorder(f"{bucket}/run") as first:
        thread = threading.Thread(target=keep_training)
        thread.start()
        try:
            lv.Recorder(f"{bucket}/run", resume="always").close()
        finally:
            done.set()
            thread.join()
    assert "run 'run' is still being written; starting a new run, 'run (2)'" in caplog.text
    assert lv.read_runs(bucket)["run"].scalars("loss").steps.tolist() == list(range(1, first.step + 1))


def test_data_is_uploaded_unasked_and_nothing_is_uploaded_twice(s3, bucket, requests_log, monkeypatch):
    assert writer.REMOTE.interval < 30
    monkeypatch.setattr(writer, "REMOTE", writer.REMOTE._replace(interval=0.2))
    with lv.Recorder(bucket) as rec:
        for start in range(0, 200, 50):
            train(rec, range(start, start + 50))
            eventually(
                lambda n=start + 50: (
                    (run := lv.read_run(bucket)).histogram_paths() and len(run.histograms("w")) == n
                )
            )
    uploads = re.findall(rf"PUT /({bucket[5:]}/\S+)", requests_log.read_text())
    uploads = [name for name in uploads if not name.endswith("/alive")]  # The heartbeat.
    assert sorted(uploads) == [name for name in s3.find(bucket) if not name.endswith("/alive")]
    assert len(uploads) < 25


@pytest.mark.parametrize("hidden", ["s3fs", "boto3"])
def test_tensorboard_follows_a_remote_run_live(bucket, hidden):
    def has(step):
        return (
            f"{step}.0"
            in board.fetch("data/plugin/layerview/scalars", run="run", name="loss", split="train").decode()
        )

    serving = tensorboard(f"{bucket}/logs", loader="python", command=command_without("tensorflow", hidden))
    with lv.Recorder(f"{bucket}/logs/run") as rec, serving as board:
        for step in (4_711, 4_712):
            train(rec, [step])
            rec.flush()
            eventually(lambda step=step: has(step))


def test_an_outage_warns_once_and_loses_nothing(s3, bucket):
    with (
        pytest.warns(lv.LayerViewWarning, match="bucket does not exist") as warned,
        lv.Recorder(bucket) as rec,
    ):
        kept = s3.cat(s3.find(bucket))
        s3.rm(bucket, recursive=True)
        train(rec, range(5))
        rec.flush()
        s3.mkdir(bucket)
        s3.pipe(kept)
        train(rec, range(5, 9))
    assert len([w for w in warned if w.category is lv.LayerViewWarning]) == 1
    assert lv.read_run(bucket).histograms("w").max.tolist() == list(range(9))


def test_a_missing_bucket_is_an_error_at_the_start_and_is_not_created(s3):
    with pytest.raises(lv.LayerViewError, match=r"Cannot write.*bucket does not exist"):
        lv.Recorder("s3://misspelt/run")
    assert not s3.exists("misspelt")
    with pytest.raises(lv.LayerViewError, match="does not exist"):
        lv.read_runs("s3://misspelt")


def test_an_exit_without_close_loses_nothing_where_the_host_name_must_be_looked_up(bucket):
    script = f"""
import fsspec, time, tb_layerview as lv
connector = {{"use_dns_cache": False, "keepalive_timeout": 0.3}}
options = {{"connector_args": connector, "retries": {{"max_attempts": 0}}}}
fsspec.config.conf["s3"] = {{"config_kwargs": options}}
rec = lv.Recorder({bucket!r})
for step in range(9):
    rec.log_scalars({{"loss": 1.0}}, step=step)
time.sleep(1)
"""
    named = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "AWS_ENDPOINT_URL": named}, check=True)
    assert len(lv.read_run(bucket).scalars("loss")) == 9


def test_missing_credentials_are_named_as_the_cause(bucket):
    script = f"""
import tb_layerview as lv
for call in (lv.read_runs, lv.Recorder):
    try:
        call({bucket!r})
    except lv.LayerViewError as error:
        print(error)
"""
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).count(
            "credentials"
        )
        == 2
    )


@pytest.mark.parametrize("scheme", ["memory:/", "local://{tmp_path}"])
def test_other_schemes_take_the_same_path(tmp_path, scheme):
    url = f"{scheme.format(tmp_path=tmp_path)}/{uuid.uuid4().hex}/run"
    with lv.Recorder(url) as rec:
        train(rec, range(3))
    assert lv.read_run(url).histograms("w").max.tolist() == [0, 1, 2]
