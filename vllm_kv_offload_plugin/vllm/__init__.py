"""All that knows vLLM's types. A new release of vLLM should change only this folder."""
