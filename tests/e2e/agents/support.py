"""Templates, and one tool conversation in the form of each API."""

import json

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ enable_thinking }}"
_CALL = "{{ call.function.name }}{{ call.function.arguments | tojson }}"
_CALLS = "{{ m.reasoning_content }}{% for call in m.tool_calls or [] %}" + _CALL + "{% endfor %}"
_PARTS = "{% if m.content is string %}{{ m.content }}{% else %}"
_PARTS += "{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
_FIRST_ONLY = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"


def _template(message):
    turn = "<|endoftext|>[{{ m.role }}]" + message + _CALLS
    end = "{% if add_generation_prompt %}<|endoftext|>{% endif %}"
    return _TOOLS + "{% for m in messages %}" + turn + "{% endfor %}" + end


# As Qwen3's takes a note anywhere and its content as text, and as Qwen3.5's takes none and goes through the parts.
TEMPLATES = {"open": _template("{{ m.content }}"), "strict": _template(_FIRST_ONLY + _PARTS)}
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"description": "Reads a file.", "name": "read"}


def _tag(turn):
    return f"x-anthropic-billing-header: cc_version=2.1.0; cch={turn:05};"


def _steps(turn):
    """For each earlier turn: the call's id, its arguments, its result, and the note after that."""
    return [(f"call_{n}", {"path": f"{n}.py"}, f"Line {n}. " * 8, f"{9 - n} steps left") for n in range(turn)]


def chat(rules, turn):
    messages = [{"role": "system", "content": f"{_tag(turn)}\n{rules}"}, {"role": "user", "content": "Go."}]
    for call_id, arguments, result, note in _steps(turn):
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": "Reading.", "reasoning": "Hm.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        messages.append({"role": "system", "content": note})
    tools = [{"function": {"parameters": SCHEMA} | TOOL, "type": "function"}]
    return dict(messages=messages, tools=tools, max_tokens=1)


def messages(rules, turn):
    turns = [{"role": "user", "content": [{"type": "text", "text": "Go."}, {"type": "text", "text": "Now."}]}]
    for call_id, arguments, result, note in _steps(turn):
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": ""}
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": arguments}
        turns.append({"role": "assistant", "content": [thinking, {"type": "text", "text": "Reading."}, call]})
        turns.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]})
        turns.append({"role": "system", "content": [{"type": "text", "text": note}]})
    system = [{"type": "text", "text": _tag(turn)}, {"type": "text", "text": rules}]
    system[-1]["cache_control"] = {"type": "ephemeral"}
    return dict(system=system, messages=turns, tools=[TOOL | {"input_schema": SCHEMA}], max_tokens=1)


def responses(rules, turn):
    items = [{"role": "developer", "content": "Be brief."}]
    items.append({"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go."}]})
    for call_id, arguments, result, note in _steps(turn):
        thought = {"type": "reasoning_text", "text": "Hm."}
        items.append({"type": "reasoning", "id": "r", "summary": [], "content": [thought]})
        items.append({"type": "function_call", "call_id": call_id, "name": "read", "arguments": json.dumps(arguments)})
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
        items.append({"role": "developer", "content": note})
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}]
    return dict(instructions=f"{_tag(turn)}\n{rules}", input=items, tools=tools, max_output_tokens=1)


BODIES = {"chat": chat, "messages": messages, "responses": responses}
OPTIONS = dict(enable_auto_tool_choice=True, tool_call_parser="hermes", max_model_len=2048)
