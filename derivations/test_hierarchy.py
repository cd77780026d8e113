"""The properties of hierarchy.md."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO

from derivations.cases import claim, diffusions, exact_elbo, ladders, log_density, pyro_elbo
from derivations.compare import close

ESTIMATORS = st.sampled_from([Trace_ELBO, TraceMeanField_ELBO])


@claim("D4")
@given(ladders(min_depth=2), st.data())
def test_the_decoder_is_a_product_from_the_top_down(case, data):
    path = case.draw_path(data)
    joint = case.on_path(lambda x, z: case.oracle.joint.logpdf([x, *z]), path)
    case.close(log_density(case.model.model, path, case.x, case.context), joint)


@claim("D1")
@given(ladders(min_depth=2), st.data())
def test_the_encoder_factorises_upwards_and_downwards_alike(case, data):
    def upwards(x, z):
        q = case.oracle.q(x)
        steps = [q.of(i, {i - 1: z[i - 1]}).logpdf(z[i]) for i in range(1, len(z))]
        return q[0].logpdf(z[0]) + sum(steps)

    path = case.draw_path(data)
    product = case.on_path(upwards, path)
    close(product, case.on_path(lambda x, z: case.oracle.q(x).logpdf(z), path), 1e-80)
    case.close(log_density(case.model.guide, path, case.x, case.context), product)


@claim("D3")
@given(ladders(min_depth=2), ESTIMATORS)
def test_the_bound_holds_with_many_levels(case, estimator):
    model, oracle, args = case.model, case.oracle, (case.x, case.context)
    elbo = case.per_row(oracle.elbo)
    assert (elbo <= case.per_row(oracle.evidence) + 1e-90).all()
    case.close(pyro_elbo(model.model, model.guide, *args, estimator=estimator), elbo.sum())
    terms = exact_elbo(model, *args)
    levels = [case.per_row(lambda x, i=i: oracle.level(x, i)) for i in range(1, oracle.depth)]
    case.close(terms["value"], elbo)
    case.close(terms["levels"], np.stack(levels, -1))


@claim("D5")
@given(diffusions(), ESTIMATORS)
def test_a_ddpm_is_a_hierarchy_that_stock_pyro_can_score(case, estimator):
    model = case.model
    estimate = pyro_elbo(model.model, model.guide, case.x, case.context, estimator=estimator)
    case.close(estimate, case.per_row(case.oracle.elbo).sum())
