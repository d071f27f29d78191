import os
import shutil
import subprocess
from pathlib import Path

import pytest
from formats import FORMATS
from harness import FIXTURES, ROOT, ScriptedServer, Server, checkpoint, shop, write_cards

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Two random models, `Tiny` and `moe`, with byte tokens."""
    folder = tmp_path_factory.mktemp("tiny")
    models = checkpoint("autoround-w4", folder / "Tiny"), checkpoint("autoround-granite-moe", folder / "moe")
    with Server(folder, *models, "--kv-cache", "64MiB") as server:
        yield server


@pytest.fixture(scope="session")
def hosted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    with Server(folder, *shop(folder)) as server:
        yield server


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("smollm2"), SMOLLM2, "--kv-cache", "512MiB") as server:
        yield server


@pytest.fixture(scope="session")
def smollm2_tokenizer():
    """As tokenizer.json defines it: the class that AutoTokenizer picks leaves out its splitting of digits."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(SMOLLM2)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, smollm2_tokenizer):
    """`thinker` has a template for tools and reasoning. The others have SmolLM2's own, which knows neither."""
    folder = tmp_path_factory.mktemp("scripted")
    for name in "thinker", "plain":
        smollm2_tokenizer.save_pretrained(folder / name)
    shutil.copy(FIXTURES / "templates/thinker.jinja", folder / "thinker/chat_template.jinja")
    cards = {
        "thinker": 'source = "thinker"\naliases = ["claude-haiku"]',
        "plain": 'source = "plain"',
        "objects": 'source = "plain"\nresponse_format = "json_object"',
        "prose": 'source = "plain"\nresponse_format = "none"',
        "house": 'base = "thinker"\ninstructions = "House rules."\neffort = "none"',
    }
    with ScriptedServer(folder, *write_cards(folder, cards)) as server:
        yield server


@pytest.fixture(
    params=[(format, stream) for format in FORMATS for stream in (False, True)],
    ids=lambda param: param[0].__name__ + "-streamed" * param[1],
)
def api(request, scripted):
    format, stream = request.param
    return format(scripted, stream)


@pytest.fixture(scope="session")
def node_modules():
    if not shutil.which("npm") or int(subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])) < 26:
        pytest.skip("needs Node.js 26")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tallow/node"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "tests/javascript/package.json", folder)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--prefer-offline"], cwd=folder, check=True)
    return folder / "node_modules"
