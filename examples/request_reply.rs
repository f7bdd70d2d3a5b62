//! Asks a question and answers it, with the Rust client: `cargo run --example request_reply [URL]`.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_client::{Client, Data, SubscribeOptions, Template};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let url = env::args().nth(1).unwrap_or("http://localhost:10105".into());
    let client = Client::connect(url.as_str()).await?;
    let mut questions = client.subscribe(SubscribeOptions::new("doubler", "double")).await?;

    let answer_one = async {
        let question = questions.next().await?;
        let number: i64 = serde_json::from_slice(question.message().data().bytes)?;
        let (answers, twice) = (Template::new("/example", "answer"), (2 * number).to_string());
        let correlation_id = question.message().correlation_id().context("it is no request")?;
        client.reply(correlation_id, answers.event(Data::json(&twice))).await?;
        anyhow::Ok(question.ack_and_confirm().await?)
    };
    let ask = async {
        let questions = Template::new("/example", "question");
        anyhow::Ok(
            client
                .request("double", questions.event(Data::json("21")), Duration::from_secs(30))
                .await?,
        )
    };
    let (reply, _) = tokio::try_join!(ask, answer_one)?;
    println!("twice 21 is {}", String::from_utf8_lossy(reply.data().bytes));
    Ok(())
}
