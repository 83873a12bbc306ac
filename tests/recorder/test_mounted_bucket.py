"""A folder with the limits of a mounted bucket: a file is written once, and nothing is renamed."""

import builtins
import errno
import os

import numpy as np
import pytest

import tb_layerview as lv
from tb_layerview._events.storage import path_in
from tb_layerview._recorder import active
from tb_layerview._writing import writer


@pytest.fixture(params=[errno.EPERM, errno.EACCES, errno.ENOTSUP])
def mount(request, tmp_path, monkeypatch):
    def limit(module, name, is_refused, code=request.param):
        def limited(path, *rest, original=getattr(module, name), **more):  # noqa: B008
            if str(path).startswith(str(tmp_path)) and is_refused(path, *rest):
                raise OSError(code, os.strerror(code))
            return original(path, *rest, **more)

        monkeypatch.setattr(module, name, limited)

    limit(os, "open", lambda p, flags, *_: flags & os.O_APPEND or (flags & os.O_WRONLY and os.path.exists(p)))
    limit(builtins, "open", lambda p, mode="r": "r" not in mode and os.path.exists(p))
    for name in ("replace", "rename"):
        limit(os, name, lambda *_: True, errno.ENOSYS)
    return tmp_path


def train(rec, steps):
    for step in steps:
        rec.log_scalars({"loss": float(step)}, step=step)
        rec.log_tensors({"w": [float(step)]}, step=step)
        rec.flush()


def test_a_folder_that_refuses_to_append_keeps_every_point_in_new_files(mount):
    with lv.Recorder(mount) as rec:
        train(rec, range(20))
        for step in (1, 2):
            rec.log_embeddings("words", np.eye(3), step=step)
            rec.flush()
        assert active.current().writer._queue.pace is writer.REMOTE
    with lv.Recorder(mount, resume="always") as rec:
        assert rec.step == 19
        train(rec, [20])
    run = lv.read_run(mount)
    assert run.scalars("loss").values.tolist() == run.statistic("drift").values.tolist() == list(range(21))
    assert run.notes == []
    assert "step 2" in (mount / "projector/projector_config.pbtxt").read_text()
    assert not list(mount.rglob(".*"))


@pytest.mark.parametrize(
    ("url", "on_windows", "elsewhere"),
    [
        ("file:///C:/logs", "C:/logs", "/C:/logs"),
        ("file://C:/logs", "C:/logs", "C:/logs"),
        ("FILE://localhost/my%20logs/%C3%A9#1", "/my logs/é#1", "/my logs/é#1"),
        ("file://server/share", "//server/share", "server/share"),
        ("my%20logs", "my%20logs", "my%20logs"),
    ],
)
def test_a_file_url_is_the_path_that_it_names(url, on_windows, elsewhere):
    assert (path_in(url, windows=True), path_in(url, windows=False)) == (on_windows, elsewhere)


def test_a_run_is_written_to_the_url_that_pathlib_makes(tmp_path):
    with lv.Recorder((tmp_path / "é run").as_uri()) as rec:
        train(rec, [1])
    assert list(lv.read_runs(tmp_path)) == ["é run"]
