"""The script of the guide to a sharded Trainer, with a tiny model in the place of its own."""

import os
import sys

import tokenizers
import torch
import torch.distributed as dist
import transformers

import ema_sidecar as es
import pages
from no_gpu import frameworks_on_the_host
from sharded_runs import close

PAGE = "docs/guides/sharded-trainer.md"


def _save_base(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "days": 1, "comes": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


@frameworks_on_the_host()
def launched(here):
    """By the guide's command for this number of ranks."""
    commands = {
        2: pages.code("docs/guides/sharded-trainer.md", "--nproc-per-node 2"),
        3: pages.code("docs/guides/sharded-trainer.md", "--nproc-per-node 3"),
    }
    sys.argv = commands[dist.get_world_size()].split()[4:]
    os.chdir(here.folder)
    if here.rank == 0:
        _save_base("base")
    dist.barrier()
    script, reader = (block.code for block in pages.python(PAGE))
    names = {}
    exec(script.replace("distilbert/distilgpt2", "base").replace('"days"', repr(here.job)), names)
    exec(reader, names)
    snapshot = es.Client(here.addresses).snapshot(here.job)
    assert snapshot.step == int(sys.argv[1])
    close(names["model"].state_dict(), snapshot.state_dict())
