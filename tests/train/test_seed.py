"""On a CPU, a seed determines the result bit for bit."""

import numpy as np

from tests.scenes import make_wall_capture
from tests.train.fixtures import make_config, make_trainer, run_training


def test_equal_seeds_give_equal_states_across_a_resume_and_other_seeds_do_not(cpu):
    capture, config = make_wall_capture(), make_config(steps=100, exposure=True, prune_opacity=0.6, seed=1)
    expected = run_training(capture, config).get_state()
    trainer = make_trainer(capture, config)
    initial_count = trainer.model.count
    trainer.run_steps(45, measure_losses=True)
    trainer.render_colour(capture.views[0].camera)
    trainer.run_steps(5)
    checkpoint = trainer.get_state()
    del trainer
    np.testing.assert_equal(run_training(capture, config, checkpoint=checkpoint).get_state(), expected)
    assert len(expected["parameters"]) != initial_count

    other_config = make_config(steps=100, exposure=True, prune_opacity=0.6, seed=2)
    assert not np.array_equal(run_training(capture, other_config).get_state()["parameters"], expected["parameters"])
