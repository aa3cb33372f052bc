//! The `lakefeed` command.

mod allocator;
mod cli;
mod client;
mod demo;
mod logging;
mod output;
mod run;
mod session;
mod shell;
mod sources;
mod table;
mod template;
mod tidy;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use lakefeed_engine::{Command, Outcome, Report};
use lakefeed_project::ProjectError;
use tokio::runtime::{Builder, Runtime};

use crate::cli::{Action, Cli};
use crate::session::Session;

/// Planning recurses over a query's expressions.
const STACK_BYTES: usize = 32 << 20;

fn main() -> ExitCode {
    allocator::keep_freed_memory();
    let cli = Cli::parse();
    logging::start(cli.options.log_format);
    // Dependencies bring two providers, so rustls cannot pick one by itself.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let outcome = perform(cli).unwrap_or_else(|error| explain(&error));
    ExitCode::from(outcome.exit_status())
}

fn perform(Cli { options, action }: Cli) -> Result<Outcome> {
    let runtime =
        Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build()?;
    // Never dropped, since that would wait for reads that nobody needs any more.
    let runtime: &Runtime = Box::leak(Box::new(runtime));
    let report = match action {
        Action::Init { folder } => {
            template::init(&options.directory.join(folder).components().collect::<PathBuf>())?
        }
        Action::Demo(demo) => runtime.block_on(demo::run(demo, &options.directory))?,
        Action::Run(how) => runtime.block_on(run::run(options.load_project()?, how))?,
        Action::Cluster(role) => runtime.block_on(run::cluster(options.load_project()?, role))?,
        Action::Schema => {
            output::print(format!("{:#}\n", lakefeed_project::settings_schema()).as_bytes())?;
            Report::default()
        }
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lakefeed", &mut script);
            output::print(&script)?;
            Report::default()
        }
        Action::Sql { query, at } => {
            let session = Session::new(&options, runtime);
            return match query {
                Some(query) => session.statement(&query, at.as_deref()),
                None => shell::run(&session, at.as_deref()),
            };
        }
        Action::Engine(command) => {
            return ask_and_execute(&Session::new(&options, runtime), command);
        }
    };
    output::report(report, options.format)
}

fn ask_and_execute(session: &Session, command: Command) -> Result<Outcome> {
    let outcome = session.command(command.clone())?;
    if outcome != Outcome::Unconfirmed {
        return Ok(outcome);
    }
    eprint!("Go on? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !std::io::stdin().is_terminal() {
        eprintln!();
    }
    if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        return session.command(command.confirmed());
    }
    eprintln!("Nothing was changed. Pass --yes to go on without this question.");
    Ok(outcome)
}

/// Prints an error, and says what it means for the exit status.
fn explain(error: &anyhow::Error) -> Outcome {
    if error.is::<output::ReaderLeft>() {
        return Outcome::Done;
    }
    logging::say(&format!("error: {error:#}"));
    if error.is::<ProjectError>() || error.is::<lakefeed_engine::Invalid>() {
        Outcome::Invalid
    } else {
        Outcome::Failed
    }
}
