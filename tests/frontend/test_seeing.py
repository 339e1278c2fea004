import os
import shutil

import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import ramp

X, W = ramp(2, 5, 2), ramp(2, 2, 2)


def test_explain_shows_fusions_and_memory(session):
    y = tc.relu(tc.conv1D(X, W * tc.constant(np.float32(2))) + 1)
    text = session.explain(tc.exp(tc.reduce_sum(y)) * 2)
    for part in ("conv1D (forward) + add, relu", "fused: exp, multiply", "of prepared weights"):
        assert part in text


def test_a_profile_lists_the_steps_and_changes_no_state(session):
    w = tc.variable(W)
    y = tc.dropout(tc.conv1D(X, w), 0.5, seed=0)
    profile = session.profile([y, tc.assign_add(w, W)], repeats=2)
    assert [step.flops for step in profile.steps if step.op.startswith("conv1D")] == [128]
    assert "GFLOP/s" in str(profile)
    np.testing.assert_array_equal(session.run(w), W)
    assert session.step == 0
    with pytest.raises(tc.ArgumentError, match="repeats"):
        session.profile(y, repeats=0)


def test_graphviz_text_has_each_node_and_edge_once():
    x = tc.placeholder("float32", [None], name="x")
    y = tc.exp(x, name="y")
    text = tc.to_graphviz({"a": y, "b": [y, x]})
    assert r'n0 [label="x\nplaceholder\nfloat32[None]"' in text
    assert (text.count("label="), text.count("->")) == (2, 1)
    with pytest.raises(tc.ArgumentTypeError, match="takes tensors"):
        tc.to_graphviz("y")


def test_names_stay_text():
    text = tc.to_graphviz(tc.constant(1, name='a"]\n\\N&lt;'))
    assert r'label="a\"]\\n\\N&amp;lt;\nconstant' in text


def test_a_notebook_falls_back_to_text_without_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert tc.constant(1)._repr_svg_() is None


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a shell script")
def test_a_notebook_shows_what_dot_draws(monkeypatch, tmp_path):
    stand_in = tmp_path / "dot"
    stand_in.write_text(f"#!/bin/sh\necho $1\n{shutil.which('cat')}\n")
    stand_in.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    y = tc.constant(1)
    assert y._repr_svg_() == "-Tsvg\n" + tc.to_graphviz(y)
