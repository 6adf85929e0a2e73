from dataclasses import fields

import pytest

from taichi_ddgs.train.config import SECTION_TYPES
from tests.settings_page import PAGE_PATH, format_page, read_descriptions


@pytest.mark.parametrize("section_type", SECTION_TYPES, ids=lambda section_type: section_type.__qualname__)
def test_every_setting_has_a_description(section_type):
    described_names = {name for name, description in read_descriptions(section_type).items() if description}
    assert described_names == {setting.name for setting in fields(section_type)}


def test_settings_page_is_up_to_date():
    assert PAGE_PATH.read_text(encoding="utf-8") == format_page(), "run `python -m tests.settings_page`"
