"""Train resumes the runs of earlier versions, and Cache validates a run before it loads an encoder."""

import shutil

import pytest
from support import graphs
from support.models import DEV_FILE, QWEN
from support.released import released_run
from support.training import events

from trainer_core.runs import Run
from trainer_core.settings import SPECS


def build_resume_graph(server, run):
    """Return the graph that has the settings of a run fixture."""
    name = run.folder.name
    shutil.move(run.folder / "photos", server.root / "input" / name)
    shutil.move(run.folder / "base.bin", server.root / "models" / "diffusion_models" / f"{name}.safetensors")
    graph = graphs.toy_training()
    graph["dataset"] = graphs.node("Flux2TrainerDataset", folder=name, trigger="ohwx", resolution=64, held_out=1)
    graph["base"] = graphs.node("Flux2TrainerBaseModel", model=f"{name}.safetensors", quantization="none")
    graph["cache"]["inputs"] |= {"dataset": ["dataset", 0], "base_model": ["base", 0]}
    graph["train"] = graphs.train(["base", 0], name=name, rank=1, steps=4, arithmetic="exact")
    return graph


@pytest.mark.parametrize("fixture_name", ["run-0.1.0", pytest.param("run-v2", marks=pytest.mark.thorough)])
def test_train_resumes_a_stored_run_by_its_directory_name(server, fixture_name):
    run = released_run(server.run_folder(fixture_name), fixture_name)

    status = server.run(build_resume_graph(server, run)).status("train")

    (server.root / "models" / "diffusion_models" / f"{fixture_name}.safetensors").unlink()
    assert status.startswith(f"{fixture_name} finished at step 4.")
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3, 4]


@pytest.mark.parametrize("fixture_name", ["run-v1", pytest.param("run-0.1.0", marks=pytest.mark.thorough)])
def test_version_1_run_resumes_on_a_dataset_that_version_2_rejects(server, fixture_name):
    name = f"rejected-{fixture_name}"
    run = released_run(server.run_folder(name), fixture_name)
    graph = build_resume_graph(server, run)
    run.settings_path.write_text(run.settings_path.read_text().replace('"photos"', f'"{name}"'))
    option_values = {key: SPECS[key].default for key in get_option_keys(server)}
    option_values["blocks"] = run.read_manifest()["settings"]["blocks"]
    graph["options"] = graphs.node("Flux2TrainerOptions", preset="none", start_lora="none", **option_values)
    graph["cache"]["inputs"]["options"] = ["options", 0]
    # Version 1 accepts this table, and takes the captions from the .txt files.
    (server.root / "input" / name / "metadata.csv").write_text('file_name,text\nleft.png,"a cat\nright.png,a dog"\n')

    job = server.run(graph)
    graph["train"]["inputs"]["seed"] = 1
    message = server.queue(graph).fail()

    (server.root / "models" / "diffusion_models" / f"{name}.safetensors").unlink()
    assert job.status("dataset").startswith("Only an existing run can continue on this dataset.")
    assert job.status("train").startswith(f"{name} finished at step 4.")
    assert [event["step"] for event in events(run, "step")] == [1, 2, 3, 4]
    assert "metadata.csv, line 2 has an unclosed quotation mark" in message


def get_option_keys(server):
    inputs = server.get("/object_info/Flux2TrainerOptions")["Flux2TrainerOptions"]["input"]["required"]
    return inputs.keys() - {"preset", "start_lora"}


def test_cache_reports_downstream_problems_before_a_loader_runs(server):
    graph = graphs.training(DEV_FILE, QWEN, name="invalid", vram=0.001)
    graph["clip"] = graphs.node("CLIPLoader", clip_name=QWEN, type="flux2")
    graph["cache"]["inputs"]["clip"] = ["clip", 0]
    job = server.queue(graph)

    message = job.fail()

    assert "The run has 2 problems" in message
    assert "the text encoder of FLUX.2 klein" in message
    assert "does not fit" in message
    assert "clip" not in job.executed()
    assert not Run(server.run_folder("invalid")).folder.exists()
