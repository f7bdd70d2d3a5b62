//! Runs the `console` blocks of the docs, each page against a new broker.
//!
//! In what a command is shown to print, `…` stands for any part of a line. A `curl -sN` never ends:
//! it runs on while the later commands do, as it would in another terminal.

use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use millrace_testkit::{Process, TIMEOUT, broker, command, eventually};

struct Example {
    command: String,
    output: Vec<String>,
}

fn examples(page: &str) -> Vec<Example> {
    let page =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page)).unwrap();
    let blocks = page.split("```console\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut examples: Vec<Example> = Vec::new();
    for line in blocks.collect::<String>().replace("\\\n", "").lines() {
        match line.strip_prefix("$ ") {
            Some(command) => examples.push(Example { command: command.into(), output: Vec::new() }),
            None => examples.last_mut().unwrap().output.push(line.into()),
        }
    }
    examples
}

fn fits(line: &str, shown: &str) -> bool {
    let Some((start, more)) = shown.split_once('…') else { return line == shown };
    line.strip_prefix(start).is_some_and(|rest| {
        (1..=rest.len()).filter_map(|cut| rest.get(cut..)).any(|rest| fits(rest, more))
    })
}

impl Example {
    fn is_shown_by(&self, printed: &str) -> bool {
        let lines: Vec<_> = printed.trim_end().lines().collect();
        lines.len() == self.output.len()
            && lines.iter().zip(&self.output).all(|(line, shown)| fits(line, shown))
    }
}

fn run_page(page: &str) {
    let broker = broker!();
    let mut started = Vec::new();
    for (number, example) in examples(page).into_iter().enumerate() {
        let line = example.command.replace("localhost:10105", &broker.address.to_string());
        let line = line.replace("localhost:10106", &broker.admin.address.to_string());
        assert_ne!(line, example.command, "an example must call the broker");
        let path = broker.launcher.home().join(format!("output-{number}"));
        let mut process = Process::spawn(
            command("sh")
                .args(["-c", &format!("exec {line}")])
                .stdout(File::create(&path).unwrap()),
        );
        if line.starts_with("curl -sN") {
            eventually("the stream opens", || path.metadata().unwrap().len() > 0);
        } else {
            assert_eq!(process.wait().code, Some(0), "{line}");
        }
        started.push((example, path, process));
    }

    assert!(!started.is_empty(), "{page} has no example");
    let deadline = Instant::now() + TIMEOUT;
    for (example, path, mut process) in started {
        while let printed = fs::read_to_string(&path).unwrap()
            && !example.is_shown_by(&printed)
        {
            assert!(
                process.is_running() && Instant::now() < deadline,
                "{}\nprinted\n{printed}",
                example.command
            );
            thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn the_readmes_examples_print_what_it_shows() {
    run_page("README.md");
}

#[test]
fn the_api_pages_examples_print_what_it_shows() {
    run_page("docs/api.md");
}

#[test]
fn the_subscriptions_pages_examples_print_what_it_shows() {
    run_page("docs/subscriptions.md");
}

#[test]
fn the_feeds_pages_examples_print_what_it_shows() {
    run_page("docs/feeds.md");
}

#[test]
fn the_operations_pages_examples_print_what_it_shows() {
    run_page("docs/operations.md");
}

#[test]
fn the_agents_pages_examples_print_what_it_shows() {
    run_page("docs/agents.md");
}
