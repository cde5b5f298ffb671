"""`thinwire sample`."""

from thinwire.cli.main import main


def test_sample_continues_the_prompt_and_escapes_control_characters(finished, capsys):
    assert main(["sample", str(finished[0]), "--prompt", "é\x1b[2J\n12 an", "--temperature", "0"]) == 0
    assert capsys.readouterr().out.startswith("é\\x1b[2J\n12 and ")
