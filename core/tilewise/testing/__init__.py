"""The conformance kit: the laws that every plugin obeys, and small checkpoints to check them on."""

from tilewise.testing.cases import Case, picture
from tilewise.testing.checkpoints import save_checkpoint, save_metadata
from tilewise.testing.configs import shrink
from tilewise.testing.law import Law
from tilewise.testing.laws import LAWS, bfloat16, bound, count, embeddings, independence, parity, sensitivity
from tilewise.testing.patching import patching
from tilewise.testing.reference import Prepared, Reference, ReferenceFailed, TransformersReference
from tilewise.testing.service import service
from tilewise.testing.subject import Subject
from tilewise.testing.sweeps import sweep
from tilewise.testing.verdicts import LawBroken, NotChecked
from tilewise.testing.vocabularies import small_tokenizer
from tilewise.testing.weight_names import check_weight_names, transformers_weight_names

__all__ = [
    "LAWS",
    "Case",
    "Law",
    "LawBroken",
    "NotChecked",
    "Prepared",
    "Reference",
    "ReferenceFailed",
    "Subject",
    "TransformersReference",
    "bfloat16",
    "bound",
    "check_weight_names",
    "count",
    "embeddings",
    "independence",
    "parity",
    "patching",
    "picture",
    "save_checkpoint",
    "save_metadata",
    "sensitivity",
    "service",
    "shrink",
    "small_tokenizer",
    "sweep",
    "transformers_weight_names",
]
