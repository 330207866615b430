"""What a request should hit when nothing fails, all fits, and requests come one at a time."""


class Reference:
    def __init__(self, s, keeps_answers, sees_forks, keeps_prompt_ends=False):
        self.keeps_prompt_ends = keeps_prompt_ends
        self.sees_forks = sees_forks
        self.s = s
        self.keeps_answers = keeps_answers
        self.groups = [group for group in s.groups if group.kind != "ring"]
        self.blocks = set()
        self.continuations = {}

    def _chunk_key(self, script, end):
        return script.values[end - 1 + self.s.lookahead] if end else None

    def _needs(self, script, end):
        """Each block is named by the chunk that it is in, and its place there."""
        chunk = self.s.chunk
        for index, group in enumerate(self.groups):
            first = {
                "window": end - group.span + 1,
                "chunked": end - end % (group.span or 1),
                "mamba": end - 1,
            }.get(group.kind, 0)
            for start in range(max(first, 0) // group.block * group.block, end, group.block):
                yield index, self._chunk_key(script, start // chunk * chunk + chunk), start

    def _floor(self, tokens):
        return tokens // self.s.chunk * self.s.chunk

    def hit(self, script):
        last = self._floor(script.prompt_length - 1)
        for end in range(last, 0, -self.s.chunk):
            if self.blocks.issuperset(self._needs(script, end)):
                return end
        return 0

    def record(self, script):
        chunk = self.s.chunk
        prompt_end = self._floor(script.prompt_length - self.s.lookahead)
        answer_end = self._floor(script.prompt_length + script.output_tokens - 1)
        known = 0
        while known < prompt_end and self._follows(script, known):
            known += chunk
        self._learn(script, prompt_end)
        points = {self._floor(script.prompt_length - 1)}
        if (
            self.sees_forks
            and known
            and len(self.continuations.get(self._chunk_key(script, known), ())) > 1
        ):
            points.add(known)
        if self.keeps_prompt_ends:
            points.add(self._floor(script.prompt_length))
        self._learn(script, answer_end)
        if self.keeps_answers:
            points.add(answer_end)
        for point in points:
            self.blocks.update(self._needs(script, point))

    def _follows(self, script, end):
        seen = self.continuations.get(self._chunk_key(script, end), ())
        return self._chunk_key(script, end + self.s.chunk) in seen

    def _learn(self, script, stop):
        for end in range(0, stop, self.s.chunk):
            seen = self.continuations.setdefault(self._chunk_key(script, end), set())
            seen.add(self._chunk_key(script, end + self.s.chunk))
