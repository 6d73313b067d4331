import own_engine


def test_the_example_agrees_with_torchs_attention(capsys):
    own_engine.main()
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(errors) == 3
    assert all(0 < error < 5e-3 for error in errors)
