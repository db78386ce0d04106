from tilewise import EngineArgs, testing
from tilewise.engine.startup import open_model
from tilewise.intake.chat import Chat


def rows(folder, size):
    parts = [{"type": "image", "image": testing.picture(size), "detail": detail} for detail in ("high", "low")]
    *_, intake = open_model(EngineArgs(model=folder))
    return [
        placed.image.plan.rows for placed in intake.request(Chat([{"role": "user", "content": parts}]), None).images
    ]


def test_low_detail_never_costs_more(checkpoint_of, family):
    high, low = rows(checkpoint_of(family), (600, 450))
    assert low <= high


def test_low_detail_is_one_tile_of_the_default_family(tiny_folder):
    assert rows(tiny_folder, (90, 90)) == [40, 4]
