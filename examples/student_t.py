"""A regression that outliers cannot drag about, as a likelihood from outside the package.

    bayesfed run likelihood=examples/student_t.py:StudentT student-t.df=4 \\
        data.source=table data.path=FOLDER data.target=COLUMN --out runs/robust
    bayesfed predict runs/robust new.csv likelihood=examples/student_t.py:StudentT
"""

import math

import torch

from bayesfed.likelihoods import Regression
from bayesfed.settings import Options, key


class StudentT(Regression):
    """The target is the model's output plus √dispersion times a draw of Student's t."""

    name = "student-t"

    class Options(Options):
        df: float = key("student-t.df", 4.0, "Degrees of freedom; fewer forgive more.", gt=2)

    def distribution(self, outputs, dispersion):
        return torch.distributions.StudentT(self.options.df, outputs[..., 0], math.sqrt(dispersion))

    def dispersion_step(self, outputs, targets, dispersion):
        """EM for a t (Lange, Little and Taylor 1989), in which far rows count less."""
        squares, df = (outputs[..., 0] - targets).square(), self.options.df
        return squares * (df + 1) / (df + squares / dispersion)
