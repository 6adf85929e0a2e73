"""The graph of images that share verified matches, and what it says about those that have no pose."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import pycolmap
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_FEW_FEATURES_COUNT = 100
"""Only selects the wording. Registration needs 30 matches to 3D points, and about a third of features match."""


@dataclass(frozen=True)
class MatchGraph:
    """The dictionaries' keys are image names, and `component_sizes` is indexed by label."""

    feature_counts: dict[str, int]
    component_labels: dict[str, int]
    component_sizes: list[int]

    @classmethod
    def from_database(cls, database: pycolmap.Database) -> Self:
        image_ids = {image.name: image.image_id for image in database.read_all_images()}
        feature_counts = {name: database.num_keypoints_for_image(index) for name, index in image_ids.items()}
        pair_ids, _ = database.read_two_view_geometry_num_inliers()
        pairs = np.array([pycolmap.pair_id_to_image_pair(pair_id) for pair_id in pair_ids], int).reshape(-1, 2)
        adjacency = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(max(image_ids.values()) + 1,) * 2)
        labels = connected_components(adjacency, directed=False)[1]
        component_labels = {name: int(labels[index]) for name, index in image_ids.items()}
        return cls(feature_counts, component_labels, np.bincount(labels).tolist())

    def explain_unposed(self, posed_names: Collection[str]) -> dict[str, str]:
        """One sentence for the user about each image that is not in `posed_names`."""
        posed_labels = {self.component_labels[name] for name in posed_names}
        reasons = {}
        for name in sorted(self.component_labels.keys() - posed_names):
            label, feature_count = self.component_labels[name], self.feature_counts[name]
            if feature_count < _FEW_FEATURES_COUNT:
                reasons[name] = f"It has too few features ({feature_count}): it is blurred, dark or plain."
            elif self.component_sizes[label] == 1:
                reasons[name] = "It matches no other photograph."
            elif label not in posed_labels:
                reasons[name] = (
                    f"It is in a separate group of {self.component_sizes[label]} photographs, "
                    "none of which matches a posed one."
                )
            else:
                reasons[name] = "It has too few matches that agree with the posed photographs."
        return reasons
