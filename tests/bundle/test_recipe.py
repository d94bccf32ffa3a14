import re

import pytest
from bundle_support import terrazzo

from terrazzo.bundle.builder.recipe import read_recipe, recipe_of

MISTAKES = {
    "[bundel]": "the top level has 'bundel'; did you mean bundle?",
    'name = "a"': "name should come after the line [bundle]",
    '[bundle]\ntarget = ["avx2"]': "bundle has 'target'; did you mean targets?",
    '[bundle]\ntargets = ["gfx905"]': "bundle.targets has 'gfx905'; did you mean gfx950?",
    '[bundle]\ntargets = ["SM90"]': "did you mean sm_90?",
    '[bundle]\ntargets = "avx2"': "bundle.targets is 'avx2'; it should be a list of strings",
    "[bundle]\ntargets = []": "bundle.targets is empty",
    '[bundle]\nname = "My_Kernels"': "did you mean my-kernels?",
    "[bundle]\nversion = true": "bundle.version is True; it should be an integer",
    '[bundle]\nsource = "operator.py"': "bundle.source has 'operator.py'; did you mean operators.py?",
    "[bundle]": "there is nothing to build",
    "[ops.lineal]": "ops has 'lineal'; did you mean linear?",
    "[ops.linear]\nwieght = 1": "ops.linear has 'wieght'; did you mean weight?",
    '[ops.linear]\nweight = "fp8-block"': "ops.linear.weight has 'fp8-block'; did you mean fp8-block128?",
    '[ops.linear]\npacked = "True"': "ops.linear.packed has 'True'; did you mean true?",
    "[ops.attention]\nwidth = 300": "ops.attention.width has 300; it should be from 1 to 256",
    "[bundle\n": "line 1",
    "a = " + "[" * 5000: "build.toml",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_named_with_its_key_and_the_nearest_choice(text, message, tmp_path):
    (tmp_path / "operators.py").touch()
    (tmp_path / "build.toml").write_text(text)
    assert message in terrazzo("build", tmp_path, "-o", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_combine_however_the_file_was_saved(encoding, tmp_path):
    text = '[bundle]\r\ntargets = ["cuda", "avx2"]\r\n[ops.rms_norm]\r\nx = ["f32", "f16"]\r\nresidual = true'
    (tmp_path / "build.toml").write_bytes(text.encode(encoding))
    recipe = read_recipe(tmp_path)
    assert recipe.targets == ["avx2", "sm_90"]
    assert [(each["x"], each["residual"]) for each in recipe.ops["rms_norm"]] == [
        ("f32", True),
        ("f16", True),
    ]
    assert recipe_of(recipe.as_table(), tmp_path) == recipe


def test_mistakes_on_the_command_line():
    with pytest.raises(ValueError, match=re.escape("--ops has 'mo'; did you mean moe?")):
        read_recipe(None, "linear,mo")
    with pytest.raises(ValueError, match=re.escape("--targets has 'avx-2'; did you mean avx2?")):
        read_recipe(None, "linear", "rocm, avx-2")
