import tree_speculation as example

from kvattn import PageAllocator


def test_tree_speculation_gives_plain_decodings_tokens_in_fewer_steps(capsys):
    example.main()
    assert int(capsys.readouterr().out.split()[-2]) < 0.8 * example.NEW_TOKENS


def test_the_example_would_notice_drafts_that_were_not_moved_into_place(monkeypatch):
    monkeypatch.setattr(
        PageAllocator, "accept", lambda self, name, drafts, path: self.roll_back(name, drafts - len(path))
    )
    job = example.make_job()
    assert example.decode_with_trees(*job)[0] != example.decode_plainly(*job)
