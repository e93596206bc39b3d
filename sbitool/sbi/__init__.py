"""``sbi`` 0.28's module paths, names, keywords and return shapes, on sbitool's engine."""

import sys
from functools import partial

from . import analysis, diagnostics, inference, neural_nets, simulators, utils
from ._lacking import lacking

# sbi spreads its names over many modules. Here each of those is its top package by another name.
_PATHS = {
    analysis: "plot plotting_classes conditional_density tensorboard_output",
    diagnostics: "sbc tarp lc2st kl misspecification",
    inference: """base trainers trainers.base trainers.npe trainers.nle trainers.nre posteriors
        trainers.marginal posteriors.base_posterior posteriors.direct_posterior potentials
        posteriors.mcmc_posterior posteriors.importance_posterior posteriors.ensemble_posterior
        posteriors.posterior_parameters potentials.base_potential potentials.ratio_based_potential
        potentials.posterior_based_potential potentials.likelihood_based_potential""",
    neural_nets: """factory estimators net_builders embedding_nets embedding_nets.cnn
        embedding_nets.fully_connected embedding_nets.permutation_invariant""",
    simulators: "linear_gaussian",
    utils: """analysis_utils metrics pyroutils restriction_estimator sbiutils simulation_utils
        torchutils tracking user_input_checks user_input_checks_utils vector_field_utils""",
}
for _module, _paths in _PATHS.items():
    vars(_module)["__getattr__"] = partial(lacking, _module.__name__)
    for _path in _paths.split():
        sys.modules[f"{_module.__name__}.{_path}"] = _module
        vars(_module).setdefault(_path.rpartition(".")[2], _module)
for _path in "sbi_types", "samplers", "samplers.mcmc", "simulators.gaussian_mixture":
    sys.modules[f"{__name__}.{_path}"] = utils  # mostly for the advice on what is lacking
