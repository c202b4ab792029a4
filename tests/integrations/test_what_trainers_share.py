"""What leaves the machine when a real trainer pushes or logs, and how TensorBoard shows our text."""

import html
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import s3
from processes import wait_until

import gpuviz
from gpuviz.api import report_text
from gpuviz.formats.object_store import Store
from gpuviz.integrations.training import as_code_block

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ODD_FILE = "__main__<img src=x>*a*.py"


@pytest.fixture
def python(cpu, built_hooks):
    cpu.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return cpu


def leaker():
    import torch

    names = {"torch": torch, "kept": []}
    source = Path(ODD_FILE).absolute()
    source.write_text("def leak(): kept.append(torch.ones(1 << 16))  # unpublished\n")
    exec(compile(source.read_text(), source, "exec"), names)
    return names["leak"]


def train_and_push(pushes_while_training):
    """Returns the files that the Trainer sent. The Hub is a stand-in, with its client's own filter."""
    import concurrent.futures

    import huggingface_hub
    import torch
    import transformers

    from gpuviz.integrations.transformers import GpuvizCallback

    pushed, leak = set(), leaker()

    def upload_folder(api, *, folder_path, ignore_patterns=None, **others):
        files = [str(file.relative_to(folder_path)) for file in Path(folder_path).rglob("*") if file.is_file()]
        chosen = huggingface_hub.utils.filter_repo_objects(files, ignore_patterns=ignore_patterns)
        pushed.update(f"{folder_path}/{name}" for name in chosen)
        (done := concurrent.futures.Future()).set_result(None)
        return done

    class Model(torch.nn.Linear):
        def forward(self, x):
            leak()
            return {"loss": super().forward(x).sum()}

    huggingface_hub.HfApi.upload_folder = upload_folder
    huggingface_hub.HfApi.create_repo = lambda *arguments, **others: SimpleNamespace(repo_id="me/model")
    arguments = transformers.TrainingArguments(
        "out", max_steps=20, save_steps=10, use_cpu=True, disable_tqdm=True, report_to=["tensorboard"],
        push_to_hub=pushes_while_training, hub_strategy="all_checkpoints",
    )  # fmt: skip
    data = [{"x": torch.ones(4)}] * 160
    trainer = transformers.Trainer(Model(4, 4), arguments, train_dataset=data, callbacks=[GpuvizCallback()])
    trainer.create_model_card = lambda **others: None
    trainer.train()
    trainer.push_to_hub()
    return sorted(pushed)


def fit_with_lightning(root, logs):
    import lightning
    import torch

    from gpuviz.integrations.lightning import GpuvizCallback

    leak, callback = leaker(), GpuvizCallback()

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            leak()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(
        max_steps=20, default_root_dir=root, logger=logs, callbacks=[callback], accelerator="cpu",
        enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Model(), torch.utils.data.DataLoader(torch.ones(20, 4)))  # fmt: skip
    return str(callback.session.path)


def as_shown(text):
    """What TensorBoard shows, provided that it is one block of plain text."""
    from tensorboard.plugin_util import markdown_to_safe_html

    (inside,) = re.fullmatch(r"<pre><code>([^<]*)\n</code></pre>", markdown_to_safe_html(text)).groups()
    return html.unescape(inside)


def findings_in_tensorboard(folder):
    from test_trainers import in_tensorboard

    return "\n".join(map(as_shown, in_tensorboard(folder)["finding"]))


@pytest.mark.parametrize("pushes_while_training", [False, True])
def test_no_push_holds_the_recording_or_its_source(python, pushes_while_training):
    pushed = python.call(train_and_push, pushes_while_training)
    assert any("checkpoint-10" in name for name in pushed) == pushes_while_training
    assert any("tfevents" in name for name in pushed) and not any("gpuviz" in name for name in pushed)
    sent = b"".join((python.folder / name).read_bytes() for name in pushed)
    assert b"unpublished" not in sent and bytes(python.folder) not in sent
    assert "unpublished" in report_text(gpuviz.open(python.folder / "out/_gpuviz"))
    assert f"{ODD_FILE}:1" in findings_in_tensorboard(python.folder / "out")


def test_a_logger_that_uploads_the_whole_folder_finds_no_recording_in_it(python):
    python.call(train_and_push, False, COMET_LOG_ASSETS="TRUE")
    (notice,) = python.notices
    assert not list(python.folder.glob("out/**/*.gpuviz")) and "COMET_LOG_ASSETS" in notice
    assert gpuviz.open(re.search(r"recording to (\S+),", notice)[1]).report()["processes"][0]["steps"] == 20


def test_lightnings_text_stays_text(python):
    python.call(fit_with_lightning, "out", True)
    assert f"{ODD_FILE}:1" in findings_in_tensorboard(python.folder / "out")


def test_no_text_breaks_out_of_its_block():
    choose = random.Random(0)
    pieces = ["```", "~~~", "<img src=x>", "</code></pre>", "<div>", "__a__", "[a]: b", "![a](b)", "|", "# ", "&lt;"]
    for _ in range(300):
        text = "\n".join("".join(choose.choices(pieces, k=3)).strip() for _ in range(3))
        assert as_shown(as_code_block(text)) == text


def test_a_url_that_gpuviz_cannot_write_to_is_no_local_folder(python):
    place = python.call(fit_with_lightning, "memory://me:xyzzy@logs", False)
    (notice,) = python.notices
    assert place in notice and "xyzzy" not in notice and not list(python.folder.glob("memory*"))
    assert gpuviz.open(place).report()["processes"][0]["steps"] == 20


@pytest.mark.release
def test_lightning_records_to_its_bucket(python, tmp_path_factory, monkeypatch):
    with s3.server(tmp_path_factory.mktemp("s3")) as (_, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        url = python.call(fit_with_lightning, "s3://runs/logs", False, **environment)
        assert url == "s3://runs/logs/gpuviz" and not list(python.folder.glob("s3*"))
        wait_until(lambda: [name.endswith(".gpuviz") for name in Store(url).listing(".parts")] == [True])
        assert gpuviz.open(url).report()["processes"][0]["steps"] == 20
