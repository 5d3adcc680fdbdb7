import numpy as np
import pytest

from eigenslide.training.model.out_of_distribution import OutOfDistributionDetector


@pytest.mark.parametrize(("slides", "width"), [(15, 512), (60, 8), (300, 1024)])
def test_new_slides_are_usual_and_a_shift_in_a_new_direction_is_not(slides, width):
    random = np.random.default_rng(slides)
    mixing = random.normal(size=(4, width))

    def profiles(count):
        return (
            5 + random.normal(size=(count, 4)) @ mixing + 0.3 * random.normal(size=(count, width))
        )

    reference = OutOfDistributionDetector.fit(profiles(slides))
    assert np.mean([reference.is_outlier(profile) for profile in profiles(200)]) < 0.02 + 1 / slides
    shifted = profiles(50) + 3 * random.normal(size=(50, width))
    assert np.mean([reference.is_outlier(profile) for profile in shifted]) > 0.9


def test_identical_training_slides_give_a_usable_limit():
    reference = OutOfDistributionDetector.fit(np.ones((20, 4)))
    assert not reference.is_outlier(np.ones(4))
    assert reference.is_outlier(np.zeros(4))
