"""The command reference, from the commands themselves.

python -m tests.cli.reference > docs/commands.md
"""

import click

from postgame.cli import main

HEAD = """# Command reference

Results go to standard output, and progress and warnings to standard error. A failure is one message
and a non-zero exit status. A RUN is a folder, a packed zip, or the fsspec URL of either.
"""


def reference():
    parts, root = [HEAD], click.Context(main, info_name="postgame", terminal_width=100)
    for name in main.list_commands(root):
        command = main.get_command(root, name)
        text = command.get_help(click.Context(command, root, name, help_option_names=[]))
        parts.append(f"## {name}\n\n```text\n{text}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")
