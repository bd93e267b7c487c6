"""A backend that knows what every KV slot and every state slot holds."""

from collections import deque
from itertools import accumulate, chain

import numpy as np

from soar.runtime.artifact.state import FAILED, RESULT_WORDS, Result, Setting, Span, StateLayout, Step
from soar.runtime.backends import engine_reference, round_reference, rounds
from soar.runtime.backends.interface import STEPS_IN_FLIGHT, Backend, feeds_mtp_head
from soar.runtime.cache.layout import ONE_TABLE, table_array
from soar.runtime.cache.spec import PAGE_TOKENS
from tests.support.fake_states import REACH, SPOILED, FakeStates

VOCAB, EOS, MAX_LENGTH = 60, 2, 512
POISON = VOCAB - 1  # never drawn; it spoils the KV of its whole span, and of every token that reads it
WEIGHTS = np.random.default_rng(0).integers(1, 2**40, 16 * MAX_LENGTH)


def fingerprints(tokens):
    """For each position, a number that stands for all the tokens up to it. It plays both the KV and the logits."""
    return np.cumsum((np.asarray(tokens, np.int64) + 1) * WEIGHTS[: len(tokens)])


def next_token(fingerprint, seed, choice):
    return int(fingerprint // 1000 + seed + choice) % POISON


def logprob(fingerprint):
    return -float(fingerprint % 1000)


class FakeBackend(Backend):
    """Like a GPU, it knows only what the messages say. It runs a step only when the host waits for it."""

    span_tokens, head_rows = 90, 7
    launcher = None

    def __init__(
        self, pages, max_seqs, max_tokens, wrong_share=0.0, tables=ONE_TABLE, slots=0, max_draft=0, length=MAX_LENGTH
    ):
        """`wrong_share` of its tokens are not the true model's, as with a draft model. `slots` give it states."""
        self.wrong_share = wrong_share
        self.layout = StateLayout(max_seqs, length, max_tokens, tables, slots > 0, max_draft, REACH)
        self.pages, self.state_slots = pages, slots
        self.words = self._zeros(self.layout.words)
        self.state = self.layout.arrays(self.words)
        self.states = FakeStates(slots, max_draft, self.state, fingerprints) if slots else None
        self.kv = np.zeros(pages * len(tables) * PAGE_TOKENS, np.int64)  # the blocks, which all tables share
        self.results = np.zeros((STEPS_IN_FLIGHT * max_tokens, RESULT_WORDS), np.int32)
        self.state |= {"results": self.results, "guesses": np.zeros_like(self.results)}
        self.queue, self.submitted = deque(), []  # the queue has a backend and a step in each entry
        self.computed_tokens = 0

    def draft_for(self, target):
        """Becomes a drafter, which runs in its target's queue."""
        names = rounds.borrowed_arrays(self.is_mtp_head, target.layout)
        self.state |= {name: target.state[source] for name, source in names.items()}
        self.results, self.queue, target.drafter = target.state["guesses"], target.queue, self
        return self

    def _zeros(self, words):
        return np.zeros(words, np.int32)

    def forward(self, step):
        in_use = [queued.buffer_set for owner, queued in self.queue if owner is self]
        assert step.buffer_set not in in_use, "its host buffers are still in use"
        self.queue.append((self, step))
        self.submitted.append(step)

    def sample(self, step):
        def wait():
            while any(queued is step for _, queued in self.queue):
                self._run_oldest()
            return self.results[step.buffer_set * self.layout.max_tokens :][: step.samples]

        return wait

    def samples(self, step):
        """The state index and the position of each sample of a step, as its messages give them."""
        first, found = self.layout.index("samples"), []
        for head in step.heads:
            words = dict((step.message if head.message is None else head.message).tolist())
            found += [(words[at], words[at + 1]) for at in range(first, first + 2 * head.rows, 2)]
        return found

    def synchronise(self):
        while self.queue:
            self._run_oldest()

    def _run_oldest(self):
        owner, step = self.queue.popleft()
        owner._receive(step.message)
        (owner._run_round if step.round else owner._run)(step)

    def _run(self, step):
        state = self.state
        assert state["step"][Step.TOKENS] == step.tokens and step.has_prefill == (state["step"][Step.PREFILLS] > 0)
        decodes = state["decode_spans"][: state["step"][Step.DECODES]]
        assert step.longest_decode == max(decodes[:, Span.START] + 1, default=0)
        self.hidden = self._body() * self._last_layer_rows(step.tokens)
        assert sum(head.rows for head in step.heads) == step.samples
        for head in step.heads:
            if head.message is not None:
                self._receive(head.message)
            self._head(head.rows, head.stages)
            if feeds_mtp_head(self):
                self.drafter.run_stage("keep_hidden", head.rows, ())
        if feeds_mtp_head(self):
            self.drafter.run_stage("follow", step.tokens, ())

    def _run_round(self, step):
        if step.round.draft_message is not None:
            self.drafter._receive(step.round.draft_message)
        for stage, rows, is_drafters in chain(*rounds.calls(step, self.drafter)):
            (self.drafter if is_drafters else self).run_stage(stage, rows, step.heads[0].stages)

    def run_stage(self, stage, rows, sampling):
        state = self.state
        if stage == rounds.BODY:
            assert state["step"][Step.TOKENS] == rows <= self.head_rows
            self.hidden = self._body()
        elif stage == "sample":
            self._head(rows, sampling)
        elif stage == "open_draft":
            round_reference.open_draft(state, self.is_mtp_head, self.layout.has_states)
        elif stage == "open_verify":
            round_reference.open_verify(state, self.layout.has_states)
        elif stage in ("look_up", "accept"):
            getattr(round_reference, stage)(state)

    def _head(self, rows, stages):
        assert 0 < rows == self.state["step"][Step.LOGIT_ROWS] <= self.head_rows
        for index in range(rows):
            result = self.results[self.state["step"][Step.FIRST_RESULT] + index]
            self._sample(self.hidden[self.state["logit_rows"][index]], *self.state["samples"][index], stages, result)

    def _receive(self, message):
        indices = message[:, 0]
        assert indices.min() >= 0 and len(np.unique(indices)) == len(indices), "a device applies them in any order"
        self.words[indices] = message[:, 1]

    def _body(self):
        """Checks all that each span and run reads, and writes its own. Returns the fingerprint of each row."""
        state, spans = self.state, sorted(engine_reference.spans(self.state), key=lambda span: span[3])
        tokens = state["step"][Step.TOKENS]
        self.computed_tokens += tokens
        assert [span[3] for span in spans] + [tokens] == [0, *accumulate(span[2] for span in spans)]
        assert tokens <= self.layout.max_tokens
        assert max(span[2] for span in spans) <= self.span_tokens
        numbers = range(len(self.layout.tables))
        engine_reference.prepare(state, len(numbers))
        written = np.concatenate([self._places(state[table_array("slots", n)][:tokens], n) for n in numbers])
        assert written.min() >= 0 and len(np.unique(written)) == len(written)
        self.kv[written] = 0  # first, since a layer writes for all spans before it reads for any
        runs = self.states.read(spans, state["step"][Step.PREFILLS] > 0) if self.states else []
        spoiled = {run.index for run in runs if run.is_spoiled}
        hidden = np.concatenate([self._span(row, at, at + count, row in spoiled) for row, at, count, _ in spans])
        for run in runs:
            self.states.write(run, hidden)
        return hidden

    def _last_layer_rows(self, tokens):
        """Returns which rows the last layer computes."""
        state, computed = self.state, np.zeros(tokens, bool)
        decodes = state["decode_spans"][: state["step"][Step.DECODES]]
        for *_, count, offset in (*decodes, *state["logit_spans"][: state["logit_spans_count"][0]]):
            computed[offset : offset + count] = True
        assert 0 < state["logit_rows_end"][0] <= tokens
        computed[state["logit_rows_end"][0] :] = False
        return computed

    def _span(self, row, start, stop, is_spoiled):
        """Like a kernel, it reads the whole of the page in which a window begins. Each table's KV is its own."""
        tokens = self.state["history"][row, :stop]
        context, places, kv, is_new = fingerprints(tokens), [], [], []
        for number, table in enumerate(self.layout.tables):
            begin = max(start - table.window + 1, 0) // PAGE_TOKENS * PAGE_TOKENS if table.window else 0
            positions = np.arange(begin, stop)
            places.append(self._places(engine_reference.slots(self.state, row, positions, number), number))
            kv.append(context[begin:] * (2 * number + 1))
            is_new.append(positions >= start)
        places, kv, is_new = map(np.concatenate, (places, kv, is_new))
        read = self.kv[places[~is_new]]
        assert ((read == kv[~is_new]) | (read == SPOILED)).all(), "a slot holds the KV of other tokens"
        if is_spoiled or POISON in tokens or SPOILED in read:
            context[:] = kv[:] = SPOILED
        self.kv[places[is_new]] = kv[is_new]
        return context[start:]

    def _places(self, slots, table):
        """Where in `kv` the slots of a table lie."""
        blocks, stray = np.divmod(slots // PAGE_TOKENS, self.layout.tables[table].stride)
        assert not stray.any(), "an entry names another layer's page"
        return blocks * PAGE_TOKENS + slots % PAGE_TOKENS

    def _sample(self, fingerprint, row, position, stages, result):
        settings, history = self.state["settings"][row], self.state["history"][row]
        result[:] = 0
        if fingerprint == SPOILED:
            result[Result.TOKEN] = FAILED
            return
        if position >= settings[Setting.PROMPT_TOKENS]:
            seed = settings[Setting.SEED_LOW] + (fingerprint % 997 < 997 * self.wrong_share)
            history[position] = next_token(fingerprint, seed, settings[Setting.CHOICE])
        result[Result.TOKEN] = history[position]
        if "logprobs" in stages:
            result.view(np.float32)[Result.LOGPROB] = logprob(fingerprint)


class FakeMtpHead(FakeBackend):
    """Its KV at a position stands for the tokens up to the next. It checks all of that, and each state it is fed."""

    is_mtp_head = True

    def __init__(self, target, wrong_share):
        layout, self.target = target.layout, target
        super().__init__(1, layout.max_seqs, layout.max_tokens, wrong_share)
        entries = target.pages * len(layout.tables) * layout.tables[rounds.whole_table(layout)].stride
        self.kv = np.zeros(entries * PAGE_TOKENS, np.int64)
        self.state["kept"] = np.zeros((layout.max_seqs, layout.max_draft + 1), np.int64)

    def run_stage(self, stage, rows, sampling):
        if stage == "keep_hidden":
            round_reference.keep_hidden(self.state, self.target.hidden)
        elif stage == "recall_hidden":
            self.hidden = round_reference.recall_hidden(self.state)
        elif stage == "follow":
            self._write(self.target.hidden)
        else:
            super().run_stage(stage, rows, sampling)

    def _write(self, fed):
        """A row that was fed the state of other tokens, as after a rejection, leaves KV that no token has."""
        made = np.zeros(self.state["step"][Step.TOKENS], np.int64)
        for index, start, count, offset in engine_reference.spans(self.state):
            context = fingerprints(self.state["history"][index, : start + count + 1])[start:]
            own = fed[offset : offset + count]
            made[offset : offset + count] = np.where(own == context[:-1], context[1:], np.minimum(own, 0))
            self.kv[engine_reference.slots(self.state, index, np.arange(start, start + count))] = made[offset:][:count]
        return made

    def _body(self):
        made = self._write(self.hidden)
        for index, start, _, offset in engine_reference.spans(self.state):
            read = self.kv[engine_reference.slots(self.state, index, np.arange(start + 1))]
            if SPOILED in read:
                made[offset] = SPOILED
            else:
                assert (read == fingerprints(self.state["history"][index, : start + 2])[1:]).all()
        return made
