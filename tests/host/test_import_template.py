"""The import template in ComfyUI's frontend."""

import pytest
from playwright.sync_api import expect
from support.browser import CHROMIUM, SET_WIDGETS, frontend, open_template, status

from trainer_core.runs import Run
from trainer_core.settings_file import load_settings

CONFIG = """
config:
  name: from_template
  process:
    - network: {linear: 2}
      train: {steps: 1, lr: 0.002, noise_offset: 0.1, dtype: bf16}
      sample: {prompts: ["[name] at sea"]}
      datasets: [{folder_path: /workspace/my_photos, resolution: 64}]
"""


@pytest.mark.thorough
@pytest.mark.skipif(not CHROMIUM, reason="BROWSER TESTS SKIPPED: no Chromium on the PATH")
def test_import_template_trains_with_the_values_of_the_config(server):
    (server.root / "input" / "config.yaml").write_text(CONFIG)
    with frontend(server) as page:
        open_template(page, "FLUX.2 training from an imported config")
        page.evaluate(SET_WIDGETS, {"width": 64, "height": 64, "sampling_steps": 1})

        page.get_by_test_id("queue-button").click()

        expect(status(page, "WARNING: There is no noise_offset here")).to_be_visible(timeout=120_000)
        expect(status(page, "Finished at step 1")).to_be_visible(timeout=300_000)
    settings = load_settings(Run(server.run_folder("from_template")).settings_path)
    assert (settings.rank, settings.learning_rate, settings.prompts) == (2, 0.002, ["from_template at sea"])
