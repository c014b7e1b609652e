"""Prints docs/reference.md, from the commands' own declarations: `make docs/reference.md`."""

import re

import typer

from hloflow.cli.commands import app

HEAD = """# Reference: flags and environment variables

`make docs/reference.md` writes this page from the code. Every command also takes `--json`, which
prints one JSON object, and `-v`, which shows logs. In a job file or in `Options`, a flag of
`convert` is spelled in snake case: `--seq-len` is `seq_len`."""
EVERYWHERE = ("--json", "--verbose", "--help")
VARIABLES = {
    "HLOFLOW_CACHE_DIR": "The folder or URL of [the cache](large-jobs.md#the-cache).",
    "HLOFLOW_STORAGE_PATIENCE": "For how many seconds a request to S3 is retried. Default: 60.",
    "HLOFLOW_KEY_PASSWORD": "The password of the key that `--sign` names.",
    "HLOFLOW_API_KEY, OPENAI_API_KEY": "The key that `validate --endpoint` sends. The first wins, "
    "and is also the key of `hloflow endpoint`.",
    "HLOFLOW_BUILDER_ID": "What the provenance calls the builder, such as a CI workflow's URL. By "
    "default, the account and the host.",
    "HLOFLOW_VERBOSE": "If it is set, child processes show their logs. `-v` sets it.",
    "HLOFLOW_SERVICE_PID": "`serve` sets it for its runs, so that they end with it.",
    "PREFECT_API_URL": "The Prefect server that records runs and gets events. By default, a "
    "temporary one.",
    "PREFECT_API_AUTH_STRING, PREFECT_API_KEY": "That server's password or key.",
    "PREFECT_HOME": "Where `serve` keeps its history and its password file.",
    "PREFECT_SERVER_API_AUTH_STRING": "A fixed `name:password` for the server of `serve`.",
    "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "Other addresses of that server, such as a proxy's.",
    "PREFECT_RUNNER_PROCESS_LIMIT": "How many runs `serve` starts at once. Default: 5.",
    "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY": "Credentials for `s3://`. The SDK's other "
    "variables work too.",
    "AWS_ENDPOINT_URL, AWS_ENDPOINT_URL_S3": "An S3 service other than Amazon's.",
    "AWS_EC2_METADATA_DISABLED": "Set it to `false` to use an EC2 instance's own credentials.",
    "GOOGLE_APPLICATION_CREDENTIALS": "Credentials for `gs://`.",
    "NO_GCE_CHECK": "Set it to `false` to use a Google instance's own credentials.",
    "STORAGE_EMULATOR_HOST": "An emulator of Google Cloud Storage, which needs no credentials.",
    "AZURE_STORAGE_CONNECTION_STRING": "Credentials for `az://`.",
    "AZURE_TOKEN_CREDENTIALS": "Which of Azure's credentials are tried. A managed identity is "
    "tried only if it is set.",
    "HF_TOKEN, HF_ENDPOINT, HF_HUB_CACHE, HF_HUB_OFFLINE": "The hub's token, its address, its "
    "local cache, and whether to use only that.",
    "JAX_PLATFORMS": "The kinds of device that a bundle may run on. `cpu` hides accelerators.",
    "XLA_FLAGS": "XLA's own flags. They are part of the key of a cached executable.",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "The share of a GPU's memory that JAX may take.",
    "CUDA_ROOT, CUDA_HOME": "Where to look for a CUDA toolkit that pip didn't install.",
}


def cell(text):
    return re.sub(r"(?<![`\w])(--[a-z-]+)", r"`\1`", text).replace("|", r"\|")


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name.upper()).strip("[]")
    value = "" if parameter.is_flag else f" {parameter.metavar}"
    return f"{parameter.opts[-1]}{value}"


def lines():
    yield HEAD
    shared = {}
    for name, command in typer.main.get_command(app).commands.items():
        yield f"\n## `{name}`\n\n{command.short_help}\n"
        own = [each for each in command.params if each.opts[-1] not in EVERYWHERE]
        again = [each for each in own if shared.get(spelling(each)) == each.help]
        if rest := [each for each in own if each not in again]:
            yield "| | |\n|---|---|"
            for each in rest:
                yield "| `{}` | {} |".format(spelling(each).replace("|", r"\|"), cell(each.help))
        if name == "convert":
            shared = {spelling(each): each.help for each in own}
        elif len(again) > len(shared) - 2:
            yield "\nIt also takes SOURCE and every flag of `convert`."
        elif again:
            flags = ", ".join(f"`{each.opts[-1]}`" for each in again)
            yield f"\nIt also takes these, as `convert` does: {flags}."
    yield "\n## Environment variables\n\n| | |\n|---|---|"
    for names, meaning in VARIABLES.items():
        yield f"| {', '.join(f'`{name}`' for name in names.split(', '))} | {meaning} |"


if __name__ == "__main__":
    print(re.sub(r"\n{3,}", "\n\n", "\n".join(lines())))
