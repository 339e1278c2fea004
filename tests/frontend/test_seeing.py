import os
import shutil
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import ramp
from tests.processes import call_in_fresh_process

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


NAMES = ['"]; n0 -> n0 ["', "ends in \\", "<script>alert(1)</script>", "<<b>bold</b>>", "\\G&amp;"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", NAMES)
def test_a_picture_shows_a_name_as_it_is(name):
    picture = ElementTree.fromstring(tc.constant(1, name=name)._repr_svg_())
    assert picture.find(".//{*}text").text == name


def generated_code(name):
    import llvmlite.binding as llvm

    with tc.name_scope(name):
        x = tc.placeholder(X.dtype, X.shape, name)
        y = tc.relu(tc.conv1D(x, tc.variable(W, name), name=name), name=name)
    with mock.patch.object(llvm, "parse_assembly", wraps=llvm.parse_assembly) as parse:
        tc.Session("cpu").run(y, {x: X})
    return "".join(call.args[0] for call in parse.call_args_list)


def test_names_do_not_reach_generated_code(tmp_path):
    empty_cache = {"TFCONV_CACHE_DIR": str(tmp_path)}
    code = call_in_fresh_process(generated_code, 'marker"\n\\', environment=empty_cache)
    assert "define" in code
    assert "marker" not in code
