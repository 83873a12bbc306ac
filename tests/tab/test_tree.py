import pytest
from playwright.sync_api import expect

from tests.server import logs

pytestmark = pytest.mark.slow

LAYERS = logs.layer_paths()


def test_the_tree_lists_layers_in_model_order_with_type_size_and_frozen_marks(show):
    tab = show("base", trainable="off")
    names = [
        "encoder",
        "block_1",
        "dense",
        "dense_1",
        "block_2",
        "dense_2",
        "dense_3",
        "head/dense_4",
        "embed",
    ]
    expect(tab.find('[role="tree"] [role="treeitem"] .name')).to_have_text(names)
    assert tab.find('[role="treeitem"]').last.inner_text().split() == ["embed", "frozen", "Embedding", "4K"]
    assert tab.sections() == [*LAYERS, "embed"]


def test_the_keyboard_folds_and_selects_and_the_views_follow(show):
    tab = show("base")
    tab.find('[role="treeitem"]').first.focus()
    for key in ("ArrowDown", "ArrowLeft"):
        tab.page.keyboard.press(key)
    assert tab.overview_rows() == ["encoder/block_1", *LAYERS[2:]]

    tab.find('[data-path="encoder/block_1"]').focus()
    for key in ("ArrowDown", "Enter"):
        tab.page.keyboard.press(key)
    expect(tab.find('[aria-selected="true"] .name')).to_have_text("block_2")
    assert tab.sections() == tab.overview_rows() == LAYERS[2:4]


@pytest.mark.parametrize("modifier", ["altKey", "ctrlKey", "metaKey"])
def test_the_browsers_own_shortcuts_pass_through_the_tree(show, modifier):
    row = show("base").find('[data-path="encoder"]')
    press = "(row, key) => row.dispatchEvent(new KeyboardEvent('keydown', key))"
    assert row.evaluate(press, {"key": "ArrowLeft", modifier: True, "bubbles": True, "cancelable": True})
    expect(row).to_have_attribute("aria-expanded", "true")


def test_the_filter_takes_globs_and_says_when_nothing_matches(show):
    tab = show("base")
    box = tab.role("searchbox", "Filter layers")
    box.fill("block_*/dense_?")
    assert tab.sections() == tab.overview_rows() == LAYERS[1:4]
    box.fill("(nothing[")
    expect(tab.find("nav")).to_contain_text("No layer matches")
    assert tab.sections() == []


def test_a_filter_that_leaves_nothing_of_the_selection_shows_what_the_tree_shows(show):
    tab = show("base", scope="encoder/block_1")
    tab.role("searchbox", "Filter layers").fill("encoder.block_2")
    assert tab.sections() == tab.overview_rows() == LAYERS[2:4]


def test_a_mostly_frozen_model_shows_what_is_trained_until_the_rest_is_asked_for(show):
    tab = show("base")
    assert tab.sections() == LAYERS
    tab.role("checkbox", "Trainable only").uncheck()
    assert tab.sections() == [*LAYERS, "embed"]
