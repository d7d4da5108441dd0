"""The page, in Chromium."""

import os
import re
import shutil
from urllib.parse import urlencode

import pytest
import training
from playwright.sync_api import expect, sync_playwright
from speaking import chat_of, recite, speaker
from viewing import FILTERS, HOSTILE, TAMED, episode, mixed, serving, write

from turngym.cli.main import main
from turngym.envs import ToolCall
from turngym.interactions import Turn, read_episodes

CALL = '<think>\nSums.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs the system package chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        # It can reach loopback, and nothing else.
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """Fails its test if a script throws, or if the page asks for anything from elsewhere."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda asked: asked.url.startswith(("http://127.0.0.1:", "file:")) or faults.append(asked))
    yield page
    page.close()
    assert not faults


@pytest.fixture(params=["served", "exported"])
def address(request, tmp_path):
    """Gives the address of a run's page."""

    def exported(folder):
        assert main(["view", str(folder), "--export", str(tmp_path / "page.html")]) == 0
        return (tmp_path / "page.html").as_uri()

    def served(folder):
        server = serving(folder)
        request.addfinalizer(lambda: server.__exit__(None, None, None))
        return server.__enter__() + "/"

    return served if request.param == "served" else exported


def test_curves_overlay_runs_follow_them_and_lead_to_their_episodes(page, tmp_path):
    first = write(tmp_path / "first", [episode(1)], [{"step": 1, "reward/mean": 0.25, "cut/replies": 0.9}])
    second = write(tmp_path / "second", [episode(1)], [{"step": 1, "reward/mean": 0.5}])
    with serving(first, second) as url:
        page.goto(url)
        latest = page.locator("figure", has_text="reward/mean").locator(".values span")
        expect(latest).to_have_text(["0.25", "0.5"])
        expect(page.locator(".note")).to_contain_text("first: Most replies are cut")
        write(second, [episode(2), episode(2, 1)], [{"step": 2, "reward/mean": 0.75}])
        expect(latest).to_have_text(["0.25", "0.75"])
        page.locator(".chip", has_text="first").click()
        expect(latest).to_have_text(["0.75"])
        plot = page.locator(".u-over").first
        plot.click(position={"x": plot.bounding_box()["width"] - 5, "y": 20})
        expect(page.locator("#count")).to_have_text("2 episodes")
        write(second, [episode(2, 2)])
        expect(page.locator("#count")).to_have_text("3 episodes")
    expect(page.locator("#status")).to_have_text("the server has stopped")


def test_filters_are_links(page, address, tmp_path):
    url = address(write(tmp_path / "run", mixed()))
    for query, count in FILTERS:
        page.goto(f"{url}#episodes?{urlencode(query)}")
        expect(page.locator("#count")).to_have_text(f"{count} episodes")
    page.get_by_role("searchbox").fill("")
    expect(page.locator("#count")).to_have_text("64 episodes")
    page.get_by_text("Next").click()
    expect(page.locator("tbody tr")).to_have_count(14)
    page.get_by_label("Ending").select_option("max_turns")
    page.get_by_role("searchbox").fill("Néedle")
    expect(page.locator("#count")).to_have_text("4 episodes")
    page.reload()
    expect(page.locator("tbody td:first-child")).to_have_text(["4-2-1", "3-2-1", "2-2-1", "1-2-1"])


def test_a_group_shows_the_trainers_advantages_and_leads_to_exact_tokens(page, address, tmp_path):
    trainer = training.trainer(tmp_path / "run", algorithm="rloo", env_args={"choices": True}, steps=1)
    trainer.learn()
    episodes = list(read_episodes(tmp_path / "run"))
    winner = next(each for each in episodes if each.reward)
    rewards = sorted((each.reward for each in episodes if each.group == winner.group), reverse=True)
    page.goto(address(tmp_path / "run") + "#episodes")
    page.get_by_role("link", name=f"group {winner.group}").first.click()
    badges = page.locator(".fact", has_text="advantage").locator(".badge")
    expect(badges).to_have_count(8)
    expected = [reward - (sum(rewards) - reward) / 7 for reward in rewards]
    assert list(map(float, badges.all_inner_texts())) == pytest.approx(expected, abs=1e-3)

    page.locator(".column-head", has_text=winner.id).click()
    page.get_by_role("link", name="tokens").click()
    (sequence,) = winner.sequences
    expect(page.locator(".sequence .sampled")).to_have_text([turn.action for turn in winner.turns])
    assert page.locator(".sequence .tokens").text_content() == trainer.agent.chat.decode(sequence.tokens)
    page.locator(".sequence .sampled").first.hover()
    logprob = sequence.logprobs[sequence.mask.index(1)]
    found = re.search(r"log (\S+) · of 4 legal", page.locator(".inspector").inner_text())
    assert float(found[1]) == pytest.approx(logprob, abs=0.01)


def test_a_transcript_has_reasoning_calls_and_each_turns_reward(page, tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    steps = ("1+1?", {"tools": tools}), [{"role": "tool", "content": "2"}], ("Anew", {"replace_history": True}), ""
    recite(speaker([CALL, "Two."], chat_of("qwen3")), *steps, output_dir=tmp_path)
    with serving(tmp_path) as url:
        page.goto(f"{url}/#episodes")
        page.get_by_text("1+1?").click()
        expect(page.locator(".reply .badge")).to_have_text(["reward 1", "reward 2", "reward 3"])
        expect(page.locator(".reasoning .text")).to_have_text("Sums.")
        expect(page.locator(".call")).to_have_text('add({"a": 1})')
        expect(page.locator(".break + .message .text")).to_have_text("Anew")


def test_markup_and_escapes_stay_text_in_every_view(page, address, tmp_path):
    folder = tmp_path / "<b>run"
    recite(speaker([HOSTILE]), HOSTILE, "", output_dir=folder)
    (spoken,) = read_episodes(folder)
    call = {"function": {"name": HOSTILE, "arguments": {HOSTILE: HOSTILE}}}
    spoken.messages[1] |= {"tool_calls": [call]}
    spoken.turns = [Turn(HOSTILE, 1, "eos", {HOSTILE: 1}, HOSTILE, (ToolCall("", "", {}, HOSTILE),), message=1)]
    spoken.step, spoken.id, spoken.env, spoken.task, spoken.error = 1, HOSTILE, HOSTILE, HOSTILE, HOSTILE
    url = address(write(folder, [spoken], [{"step": 1, HOSTILE: 1, "constructor": 2}]))
    place = urlencode({"file": "episodes/step-000001.jsonl", "line": 1})
    views = {
        "curves": "figure",
        f"episodes?{urlencode({'env': HOSTILE, 'text': HOSTILE})}": "td.wide",
        f"transcript?{place}": ".reasoning",
        "group?split=episodes&step=1&group=0": "article",
        f"tokens?{place}": ".sequence",
        f"curves?{urlencode({'run': HOSTILE})}": ".note",
    }
    for view, part in views.items():
        page.goto(f"{url}#{view}")
        expect(page.locator(part).filter(has_text=TAMED).first).to_be_visible()
        assert page.locator("img").count() == 0 and page.evaluate("window.hit") is None
        assert "\x1b" not in page.locator("main").inner_text()


def test_an_export_holds_whole_groups_from_the_first_step_to_the_last(page, tmp_path, capsys):
    write(tmp_path, mixed())
    assert main(["view", str(tmp_path), "--export", str(tmp_path / "page.html"), "--episodes", "8"]) == 0
    assert "about 8 episodes" in capsys.readouterr().out and str(tmp_path) not in (tmp_path / "page.html").read_text()
    page.goto((tmp_path / "page.html").as_uri() + "#episodes")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["step 4, group 3"] * 4 + ["step 1, group 0"] * 4)
    expect(page.locator("#status")).to_have_text("export with 8 of 64 episodes")
    assert main(["view", str(tmp_path), "--export", str(tmp_path / "metrics.jsonl")]) == 2


def test_the_page_asks_for_the_token(page, tmp_path):
    with serving(write(tmp_path, mixed()), token="key") as url:
        page.goto(f"{url}/#episodes")
        page.get_by_label("token").fill("key")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("64 episodes")
