from engine.tokens.chat import Chat
from tests.builders.text import VOCABULARY, bare_settings


def chat(model, changes=None):
    return Chat(model, {"eos_token_id": 2}, bare_settings(changes))


def test_a_prompt_has_one_bos_with_or_without_the_template(chat_model):
    templated, raw = chat(chat_model), chat(chat_model, {"data.chat_template": False})
    hi = [VOCABULARY[letter] for letter in "hi"]
    turn = [VOCABULARY["u"], VOCABULARY[":"], *hi, 3, VOCABULARY["a"], VOCABULARY[":"]]
    assert templated.encode("hi").token_ids == [1, *turn]
    assert raw.encode("hi").token_ids == raw.encode("<s>hi").token_ids == [1, *hi]


def test_the_templates_end_of_turn_ends_a_completion_though_the_config_omits_it(chat_model):
    assert chat(chat_model).end_tokens == {2, 3}


def test_rewards_see_a_think_tag_that_the_template_opened(chat_model):
    opening, plain = chat(chat_model, {"data.template_options": {"opens": True}}), chat(chat_model)
    assert opening.decode(opening.encode("hi"), [VOCABULARY["x"], 3]) == "<think>\nx"
    assert plain.decode(plain.encode("say <think>"), [VOCABULARY["x"], 3]) == "x"
