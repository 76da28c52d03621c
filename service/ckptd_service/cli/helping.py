"""Lays out `--help`. typer's own shows Python's types, and differs between its versions."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

EXAMPLES = {
    "serve": ["--store s3://bucket/runs --buffer-size 64Gi --listen unix:/run/ckptd/grpc.sock"],
    "dashboard": ["--store s3://bucket/runs"],
    "doctor": ["--store s3://bucket/runs --checkpoint-size 3Gi --grace-period 2m"],
    "status": ["--store s3://bucket/runs", "--address unix:/run/ckptd/grpc.sock"],
    "ls": ["--store s3://bucket/runs", "--sort best", "gpt2"],
    "show": ["gpt2", "gpt2 best --key model"],
    "diff": ["gpt2 latest~1 latest", "gpt2 best latest --run gpt2-low-lr"],
    "du": ["gpt2"],
    "tag": ["gpt2 release 3000", "gpt2 release --delete"],
    "mark": ['gpt2 3000 suspect --reason "the loss spiked"'],
    "rollback": ["gpt2 healthy"],
    "verify": ["gpt2 latest"],
    "save": ["gpt2 --tag before-maintenance --wait"],
    "prune": ["gpt2 --keep-last 3 --keep-every 1000 --dry-run", "gpt2 --abandoned"],
    "rm": ["gpt2 2000", "gpt2"],
    "cp": ["gpt2 --to gs://archive/runs", "gpt2 best --as gpt2-final"],
    "export": ["gpt2 best ./model --dtype bfloat16", "gpt2 latest checkpoint.pt"],
    "import": ["old-gpt2 checkpoint.pt --step 1000"],
}


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar).strip("[]")
    return ", ".join(sorted(parameter.opts, key=len)) + ("" if parameter.is_flag else f" {parameter.metavar}")


def _meaning(parameter: Any) -> str:
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    has_default = not (parameter.required or default is None or default is False)
    notes = [f"Default: {default}."] * has_default + [f"Variable: {parameter.envvar}."] * bool(parameter.envvar)
    return " ".join([parameter.help, *notes])


def _write_parameters(parameters: list[Any], formatter: Any) -> None:
    for kind, title in (("argument", "Arguments"), ("option", "Options")):
        if rows := [(_name(one), _meaning(one)) for one in parameters if one.param_type_name == kind]:
            with formatter.section(title):
                formatter.write_dl(rows)


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        shown = [one for one in self.params if one.required or one.param_type_name == "argument"]
        usage = [_name(one) if one.required else f"[{_name(one)}]" for one in shown]
        formatter.write_usage(ctx.command_path, " ".join([*usage, "[OPTIONS]"]))
        formatter.write_paragraph()
        formatter.write_text(self.help)
        with formatter.section("Examples"):
            for arguments in EXAMPLES[str(self.name)]:
                # Not wrapped, so that it can be pasted.
                formatter.write(f"  {ctx.command_path} {arguments}\n")
        _write_parameters(self.params, formatter)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, "COMMAND [OPTIONS]")
        formatter.write_paragraph()
        formatter.write_text(self.help)
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.help) for name, command in self.commands.items()])
        _write_parameters(self.params, formatter)
        formatter.write_paragraph()
        formatter.write_text("Each command's help has an example: ckptd ls --help")
