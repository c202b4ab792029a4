"""A user in JupyterLab copies each step of the card into a new cell, and the cell that ran out of memory then runs."""

import re

import pytest
from lab import NOTEBOOK
from oom_cells import CASES, FORGET, IMPORTS, TRAIN
from playwright.sync_api import expect

TRAINING, NEW = 1, 2


def run_in_a_new_cell(page, code):
    page.page.evaluate(f"(code) => {NOTEBOOK}.model.cells.get({NEW}).sharedModel.setSource(code)", code)
    page.run(NEW)
    assert "error" not in [output["output_type"] for output in page.outputs(NEW)], page.outputs(NEW)


@pytest.mark.slow
def test_the_steps_are_pasted_in_order_and_the_cell_then_runs(notebook, fake_gpus):
    page = notebook([f"{IMPORTS}\n%gpuviz", TRAIN, ""], fake_gpus)
    page.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.run(0)
    card = page.page.locator(".jp-Cell").nth(TRAINING).locator(".gv-card")
    for name, case in CASES.items():
        run_in_a_new_cell(page, case.set_up)
        page.run(TRAINING)
        error, _ = page.outputs(TRAINING)
        assert error["ename"] == "OutOfMemoryError"
        traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))
        assert case.fails_in in re.search(r"-> .*", traceback)[0]
        if name == "forward":
            page.press("Findings (1)")
            expect(page.widget().locator(".gv-card ol")).to_have_text(card.locator("ol").text_content())
        for button in card.locator("ol").get_by_role("button", name="Copy").element_handles():
            button.click()
            run_in_a_new_cell(page, page.page.evaluate("navigator.clipboard.readText()"))
        page.run(TRAINING)
        assert page.printed(TRAINING) == "trained\n", name
        run_in_a_new_cell(page, FORGET)
