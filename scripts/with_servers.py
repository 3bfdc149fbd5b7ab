"""Run a command while llama.cpp and Ollama serve a real model on loopback.

    .venv/bin/python scripts/with_servers.py scripts/test tests/real

This needs `micromamba` and the `local` extra. The first run installs both servers from conda-forge
and downloads the model from the Hugging Face hub. They are kept in ~/.cache/meshflow-servers.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from huggingface_hub import hf_hub_download

HOME = Path.home() / ".cache" / "meshflow-servers"
PACKAGES = {"llama-server": "llama.cpp", "ollama": "ollama"}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
STREAMS, CONTEXT = 4, 2048
STARTUP_SECONDS = 120

# The model's own template has no place for tools. Like Mistral's and Gemma's, the one for llama.cpp
# refuses a conversation whose roles do not alternate, or that has a late system message.
JINJA = """
{%- set state = namespace(next='user') -%}
{%- for message in messages -%}
{%- if message.role == 'system' -%}
  {%- if not loop.first %}{{ raise_exception('a system message must come first') }}{% endif -%}
{%- elif message.role != 'tool' and not message.tool_calls -%}
  {%- if message.role != state.next %}{{ raise_exception('roles must alternate') }}{% endif -%}
  {%- set state.next = 'assistant' if message.role == 'user' else 'user' -%}
{%- endif -%}
{%- if loop.first and tools -%}
<|im_start|>system
Tools:{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|im_end|>{{ '\\n' }}
{%- endif -%}
<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
{{- '</tool_call>' -}}
{%- endfor -%}
<|im_end|>{{ '\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif -%}
"""
MODELFILE = '''
FROM .
PARAMETER num_thread 1
PARAMETER stop <|im_end|>
TEMPLATE """{{ with .Tools }}<|im_start|>system
Tools:{{ range . }} {{ .Function }}{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls -}}
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
'''


def installed(program):
    """Each has an environment of its own, since their builds of ggml clash."""
    prefix = HOME / PACKAGES[program]
    if not (prefix / "bin" / program).exists():
        create = ["micromamba", "create", "-qy", "-p", prefix, "--override-channels"]
        subprocess.run([*create, "-c", "conda-forge", f"{prefix.name}=*=cpu*"], check=True)
    return prefix / "bin" / program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(port, program, *arguments, env=None):
    """Gives the server's address once it is ready."""
    url, log = f"http://127.0.0.1:{port}", HOME / f"{program}.log"
    command = [installed(program), *map(str, arguments)]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, env=env) as server:
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while not is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{program} did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def is_ready(url):
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/v1/models", trust_env=False).is_success
    return False


def import_model(env):
    """Ollama converts the weights to GGUF. Returns that file, which llama.cpp reads too."""

    def ollama(*arguments, cwd=None):
        command = [installed("ollama"), *arguments]
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
        return sys.exit(done.stderr) if done.returncode else done.stdout

    with tempfile.TemporaryDirectory() as folder:
        for name in FILES:
            Path(folder, name).write_bytes(Path(hf_hub_download(MODEL, name)).read_bytes())
        Path(folder, "Modelfile").write_text(MODELFILE)
        ollama("create", "smollm2", "--quantize", "q8_0", cwd=folder)
    lines = ollama("show", "smollm2", "--modelfile").splitlines()
    return next(line.removeprefix("FROM ") for line in lines if line.startswith("FROM "))


def main(command):
    port = free_port()
    env = os.environ | {
        "HOME": str(HOME),
        "OLLAMA_MODELS": str(HOME / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT),
        "OLLAMA_NUM_PARALLEL": str(STREAMS),
        "OLLAMA_NO_CLOUD": "1",
    }
    with serving(port, "ollama", "serve", env=env) as ollama:
        port = free_port()
        arguments = ["--model", import_model(env), "--alias", "smollm2", "--port", port]
        arguments += ["--threads", 1, "--parallel", STREAMS, "--ctx-size", STREAMS * CONTEXT]
        arguments += ["--cache-ram", 0, "--offline", "--jinja", "--chat-template", JINJA]
        with serving(port, "llama-server", *arguments) as llama:
            urls = {"MESHFLOW_TEST_LLAMA_URL": llama, "MESHFLOW_TEST_OLLAMA_URL": ollama}
            return subprocess.run(command, env=os.environ | urls).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
