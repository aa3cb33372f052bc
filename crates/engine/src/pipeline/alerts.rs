//! Tells webhooks when a trouble starts, while it lasts and when it ends.
//!
//! What each webhook was told is kept in the lake, so a restart neither repeats nor forgets it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lakefeed_lake::Commit;
use lakefeed_project::{Alert, AlertFormat};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Event, Pipeline};
use crate::calendar::Time;
use crate::model::digest;
use crate::sinks::{SinkStatus, sink_troubles};
use crate::stored::Shelf;
use crate::summary::{Trouble, source_troubles, table_troubles};
use crate::{Outcome, threads};

/// By a digest of the webhook, the subject and the kind.
const TOLD: Shelf<Notice> = Shelf::named("alerts");

/// A source's lag changes without any event, so troubles are also looked for by the clock.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Alerter {
    next_look: Option<Instant>,
    pub is_sending: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Notice {
    trouble: Trouble,
    since: Time,
    told_at: Time,
}

struct Message {
    key: String,
    alert: Alert,
    notice: Notice,
    /// `firing`, `reminder` or `resolved`.
    status: &'static str,
}

impl Pipeline {
    /// Sends what is due, and says when to call again.
    pub(super) fn alert(&mut self) -> Result<Option<Duration>> {
        let is_watching = self.run.as_ref().is_some_and(|run| !run.once) && !self.is_stopping;
        if !is_watching
            || self.context.project.settings.alerts.is_empty()
            || self.alerter.is_sending
        {
            return Ok(None);
        }
        let wait =
            self.alerter.next_look.and_then(|time| time.checked_duration_since(Instant::now()));
        if wait.is_none() {
            self.send_alerts()?;
        }
        Ok(wait.or(Some(LOOK_PERIOD)))
    }

    /// A run with `--once` looks for troubles when all else is done.
    pub(super) fn alert_at_end(&mut self) -> Result<()> {
        if !self.run.as_ref().is_some_and(|run| run.once) {
            return Ok(());
        }
        self.follow_head()?;
        self.send_alerts()?;
        while self.alerter.is_sending {
            self.wait(LOOK_PERIOD)?;
            self.run_tasks();
        }
        let state = std::mem::take(&mut self.pending.state);
        self.writer.commit(Commit { state, ..Commit::default() }).map(drop)
    }

    fn send_alerts(&mut self) -> Result<()> {
        self.alerter.next_look = Some(Instant::now() + LOOK_PERIOD);
        let messages = self.due_alerts()?;
        if messages.is_empty() {
            return Ok(());
        }
        self.alerter.is_sending = true;
        let (events, project) = (self.sender.clone(), self.context.project.settings.name.clone());
        threads::spawn("alerts", move || {
            let (mut changes, mut failed) = (Vec::new(), Vec::new());
            for message in messages {
                if failed.contains(&message.alert.webhook) {
                    continue;
                }
                match threads::catching(|| message.send(&project)).flatten() {
                    Ok(()) if message.status == RESOLVED => changes.push(TOLD.remove(&message.key)),
                    Ok(()) => changes.push(TOLD.set(&message.key, &message.notice)),
                    Err(error) => {
                        tracing::warn!(
                            "cannot send the alert on {}: {error:#}",
                            message.notice.trouble.subject
                        );
                        failed.push(message.alert.webhook);
                    }
                }
            }
            let record = move |pipeline: &mut Pipeline| {
                let pause = if failed.is_empty() { LOOK_PERIOD } else { PAUSE_AFTER_FAILURE };
                (pipeline.alerter.is_sending, pipeline.alerter.next_look) =
                    (false, Some(Instant::now() + pause));
                pipeline.pending.state.append(&mut changes);
                pipeline.wants_tick = true;
                true
            };
            events.send(Event::Task(Box::new(record))).ok();
        })?;
        Ok(())
    }

    fn due_alerts(&self) -> Result<Vec<Message>> {
        let (head, now) = (&self.world.head, self.context.now());
        let troubles =
            [table_troubles(head)?, source_troubles(&self.live), sink_troubles(&self.live)]
                .concat();
        let (mut told, mut messages) = (TOLD.all(head)?, Vec::new());
        for alert in &self.context.project.settings.alerts {
            let hook = digest(alert.webhook.expose());
            for trouble in &troubles {
                let key = format!("{hook} {} {}", trouble.subject, trouble.kind);
                let (status, since) = match told.remove(&key) {
                    None => ("firing", now),
                    Some(last) if last.told_at + alert.remind.0 <= now => ("reminder", last.since),
                    Some(_) => continue,
                };
                let notice = Notice { trouble: trouble.clone(), since, told_at: now };
                messages.push(Message { key, alert: alert.clone(), notice, status });
            }
            for (key, last) in told.extract_if(.., |key, _| key.starts_with(&hook)) {
                // A source that has only just started may yet meet its trouble again.
                let mut sources = self
                    .sources
                    .iter()
                    .filter(|source| Some(&source.name) == last.trouble.source.as_ref());
                let is_untried = last.trouble.kind == SinkStatus::TROUBLE
                    && self.sinks.is_untried(&last.trouble.subject);
                if sources.all(|source| source.has_caught_up()) && !is_untried {
                    messages.push(Message {
                        key,
                        alert: alert.clone(),
                        notice: Notice { told_at: now, ..last },
                        status: RESOLVED,
                    });
                }
            }
        }
        Ok(messages)
    }
}

const RESOLVED: &str = "resolved";

impl Message {
    fn send(&self, project: &str) -> Result<()> {
        let client = reqwest::blocking::Client::builder().timeout(TIMEOUT).build()?;
        let reply = client.post(self.alert.webhook.expose()).json(&self.body(project)).send();
        // The address is a secret.
        let reply = reply
            .and_then(|reply| reply.error_for_status())
            .map_err(reqwest::Error::without_url)?;
        let field = match self.alert.format {
            AlertFormat::Dingtalk => "errcode",
            AlertFormat::Feishu => "code",
            _ => return Ok(()),
        };
        let code = reply.json::<Value>().ok().and_then(|reply| reply[field].as_i64()).unwrap_or(0);
        ensure!(code == 0, "the webhook answered with the code {code}");
        Ok(())
    }

    fn body(&self, project: &str) -> Value {
        let Notice {
            trouble: Trouble { subject, kind, message, outcome, next, .. },
            since,
            told_at,
        } = &self.notice;
        let severity = if *outcome == Outcome::Done { "warning" } else { "critical" };
        let text = match self.status {
            RESOLVED => format!(
                "Lakefeed {project}, resolved: {}",
                message.lines().next().unwrap_or_default()
            ),
            "reminder" => format!(
                "Lakefeed {project}, since {}: {message}\nNext: {next}",
                since.format("%Y-%m-%d %H:%M UTC")
            ),
            _ => format!("Lakefeed {project}: {message}\nNext: {next}"),
        };
        match self.alert.format {
            AlertFormat::Json => json!({
                "project": project, "status": self.status, "severity": severity, "subject": subject,
                "kind": kind, "message": message, "since": since, "next": next,
            }),
            // Messages quote records, which must not turn into mentions or links.
            AlertFormat::Slack => {
                json!({"text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"), "mrkdwn": false})
            }
            AlertFormat::Feishu => {
                json!({"msg_type": "text", "content": {"text": text.replace('<', "‹")}})
            }
            AlertFormat::Dingtalk => json!({"msgtype": "text", "text": {"content": text}}),
            AlertFormat::Alertmanager => json!([{
                "labels": {"alertname": "Lakefeed", "project": project, "subject": subject, "kind": kind, "severity": severity},
                "annotations": {"summary": message, "next": next},
                "startsAt": since,
                // It takes an alert for ended once this has passed, so this outlasts a reminder.
                "endsAt": if self.status == RESOLVED { *told_at } else { *told_at + self.alert.remind.0 * 3 },
            }]),
        }
    }
}
