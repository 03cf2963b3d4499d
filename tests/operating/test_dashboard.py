"""The page in a real browser, against a real training job, and the server behind it."""

import http.client
import itertools
import json
import os
import shutil
import signal
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver

from nexus_trio._dashboard.view import _joined
from nexus_trio._monitor.curves import MOST_POINTS, MOST_SCALARS, Curves
from support import wait_until
from support.operating import require, train_on, trains_on
from support.processes import finish

NAME = "<script>document.title = 'run'</script><img src=x>"  # Of the scalar in `train_on`.


class Browser:
    def __init__(self, folder):
        require(driver := shutil.which("chromedriver"))
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        flags = [
            "headless",
            "no-sandbox",
            "window-size=1400,1000",
            f"user-data-dir={folder}/profile",
        ]
        for flag in [*flags, "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
            options.add_argument(f"--{flag}")
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return self.driver.execute_script(script, selector)

    def wait_for(self, selector, words):
        wait_until(lambda: any(words in each for each in self.texts(selector)), 90)

    def loss_chart(self):
        """Its steps, its number of checkpoints, and its number of other marks."""
        script = """const {data, layout} = document.querySelector("#charts .plot");
                    return [data[0].customdata, data[1].x.length, layout.shapes?.length ?? 0]"""
        return self.driver.execute_script(script)

    def check_is_clean(self, origin):
        """The job's text is text, nothing has failed, and nothing has come from elsewhere."""
        self.wait_for("#charts .name", NAME)
        assert not self.texts("img") and self.driver.title.endswith("nexus-trio")
        assert [each for each in self.driver.get_log("browser") if each["level"] == "SEVERE"] == []
        events = (json.loads(x["message"])["message"] for x in self.driver.get_log("performance"))
        sent = [x["params"] for x in events if x["method"] == "Network.requestWillBeSent"]
        urls = [x["request"]["url"] for x in sent if x["documentURL"].startswith(origin)]
        assert urls and all(url.startswith((origin, "data:")) for url in urls)


@pytest.fixture
def browser(processes, monkeypatch):
    monkeypatch.setenv("SE_OFFLINE", "true")
    browser = Browser(processes.folder)
    yield browser
    browser.driver.quit()


def open_dashboard(operator, *arguments):
    dashboard = operator.start("dashboard", *arguments)
    line = dashboard.stdout.readline()
    assert line.startswith("Open "), dashboard.stderr.read()
    return dashboard, line.split()[1]


def test_the_page_follows_a_run_through_the_death_of_rank_0(processes, operator, browser):
    options = {"save_path": "saved", "metrics_path": "metrics.jsonl"}
    job = processes.start_job(3, train_on, options, options=["--respawn", "--min=1"])
    status = operator.status_when(lambda x: trains_on(3)(x) and x["training"]["step"] > 20)
    dashboard, url = open_dashboard(operator)
    saver = operator.start("dashboard", "--save", "followed.html")
    browser.driver.get(url)
    browser.wait_for("#ranks tr", f"pid {(victim := status['ranks'][0]['pid'])}")
    steps, checkpoints, changes = browser.loss_chart()
    assert steps[0] <= 2 and checkpoints >= 2 and changes == 0  # All that came before it.
    wait_until(lambda: browser.loss_chart()[0][-1] > steps[-1], 90)
    wait_until(lambda: browser.texts("#traffic-total") not in ([""], ["0 B/s"]), 90)

    os.kill(victim, signal.SIGKILL)
    browser.wait_for("#events li", f"rank 0 ({status['ranks'][0]['host']}, pid {victim}) is gone")
    browser.wait_for("#events li", "has joined")
    replacement = operator.status_when(trains_on(3))["ranks"][2]["pid"]
    browser.wait_for("#ranks tr", f"pid {replacement}")
    (processes.folder / "slow").write_text(str(replacement))
    browser.driver.refresh()
    browser.wait_for("#verdict", f"pid {replacement}) is slow")
    assert str(victim) not in "".join(browser.texts("#ranks tr td:nth-child(2)"))
    steps, _, changes = browser.loss_chart()
    assert steps[0] <= 8 and steps == sorted(steps) and changes == 2
    browser.check_is_clean(url.partition("?")[0])

    operator.say("stop")
    browser.wait_for("#verdict", "The job has ended.")
    dashboard.terminate()
    assert [finish(each).returncode for each in (job, dashboard, saver)] == [0, 0, 0]
    browser.wait_for("#connection", "does not answer")

    operator.say("dashboard", "metrics.jsonl", "--save", "recorded.html")
    for name in ("followed.html", "recorded.html"):
        browser.driver.get("about:blank"), browser.driver.get_log("browser")
        browser.driver.get(page := (processes.folder / name).as_uri())
        browser.check_is_clean(page)
        browser.wait_for("#events li", f"pid {victim}) is gone")
        assert len(browser.texts("#ranks tr")) == 3 and browser.loss_chart()[0][0] <= 8


def test_only_the_token_and_its_own_name_get_an_answer(processes, operator):
    processes.start_job(2, train_on, {})
    operator.status_when(lambda x: trains_on(2)(x) and x["training"]["step"] > 2)
    (processes.folder / "token").write_bytes("\ufeffa token & sixteen more\r\n".encode())
    url = urlsplit(open_dashboard(operator, "--token-file=token")[1])

    def get(path, **headers):
        connection = http.client.HTTPConnection(url.hostname, url.port)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        answer = response.status, response.read().decode()
        connection.close()
        return answer

    assert url.hostname == "127.0.0.1"
    for path in ("/", "/view", "/metrics"):
        assert [get(path + each)[0] for each in ("", "?token=%C3%A9", f"?{url.query}")] == [
            401,
            401,
            200,
        ]
        assert get(f"{path}?{url.query}", Host="rebound.example")[0] == 400
    text = get("/metrics", Authorization="Bearer a token & sixteen more", Host="localhost:1")[1]
    metrics = {each.name: each.samples for each in text_string_to_metric_families(text)}
    assert [metrics[name][0].value for name in ("nexus_up", "nexus_ranks")] == [1, 2]
    assert metrics["nexus_training_scalar"][0].labels == {"name": NAME}
    assert [each.labels["rank"] for each in metrics["nexus_rank_sent_bytes"]] == ["0", "1"]
    assert "cannot be used" in operator.refusal("dashboard", f"--port={url.port}")


def test_what_cannot_be_shown_or_saved_is_refused(processes, operator):
    line = json.dumps(average(1) | {"shares": [1]})
    (path := processes.folder / "m.jsonl").write_text(f"\ufeff{line}\r\n\r\n{line[:20]}")
    assert "Saved" in operator.say("dashboard", "m.jsonl", "--save=a.html")
    assert "page to write" in operator.refusal("dashboard", "--save=m.jsonl")
    assert "no folder" in operator.refusal("dashboard", "--save=x/a.html")
    assert "no job" in operator.refusal("dashboard")
    assert "cannot be read" in operator.refusal("dashboard", "other.jsonl")
    path.write_text(f"{line}\n[]\n")
    assert "line 2 of m.jsonl" in operator.refusal("dashboard", "m.jsonl")


def average(step):
    return {"event": "average", "time": step / 2, "step": step, "samples": step, "loss": 3 * step}


def test_the_history_is_bounded_and_outlives_the_ranks_that_remember_its_beginning():
    founder, joiner = Curves(), Curves()
    for step in range(1, 20_001):
        for curves in [founder] * (step <= 15_000) + [joiner] * (step > 12_000):
            curves.add(average(step))
    founder.add(average(1) | {"event": "log", "scalars": dict.fromkeys(map(str, range(999)), 1)})
    history = founder.read()
    assert len(history.scalars) == MOST_SCALARS and len(history.curves["loss"]) <= MOST_POINTS
    assert _joined(history, history) == history
    points = _joined(history, joiner.read()).curves["loss"]
    assert all(each.value == 3 * each.step == 6 * each.time for each in points)
    gaps = [b.step - a.step for a, b in itertools.pairwise(points)]
    assert points[0].step < 32 and points[-1].step > 19_968 and 0 < min(gaps) <= max(gaps) <= 48
