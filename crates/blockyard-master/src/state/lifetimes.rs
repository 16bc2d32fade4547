//! Apps that are cleared when their owner has been silent for too long.
//!
//! Only the length of a lifetime is stored. It starts anew whenever the master could not have heard of a
//! renewal: after a restart or a pause, and while no worker is in service.

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::{Duration, Instant};

use blockyard_core::{App, ErrorKind, IncidentKind, Result, Selector};
use blockyard_net::messages::{AppLifetime, JournalEntry};

use super::State;

/// Each app's lifetime, and its last renewal.
#[derive(Default)]
pub(super) struct Lifetimes(BTreeMap<App, (Duration, Instant)>);

fn entry(app: &App, lifetime: Duration) -> JournalEntry {
    let lifetime = AppLifetime { app: app.to_string(), millis: lifetime.as_millis() as u64 };
    JournalEntry { lifetime: Some(lifetime), ..JournalEntry::default() }
}

impl Lifetimes {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = JournalEntry> {
        self.0.iter().map(|(app, (lifetime, _))| entry(app, *lifetime))
    }

    pub(super) fn insert(
        &mut self,
        AppLifetime { app, millis }: &AppLifetime,
        now: Instant,
    ) -> Result<()> {
        self.0.insert(App::new(app)?, (Duration::from_millis(*millis), now));
        Ok(())
    }

    /// A lifetime ends with a removal of its whole app. It gives the apps that had one.
    pub(super) fn remove(&mut self, selector: &Selector) -> Vec<App> {
        match selector {
            Selector::App(app) => Vec::from_iter(self.0.remove_entry(app).map(|(app, _)| app)),
            Selector::Everything => std::mem::take(&mut self.0).into_keys().collect(),
            Selector::Block(_) | Selector::Family(..) => Vec::new(),
        }
    }
}

impl State {
    /// Sets or renews a lifetime, or only looks if it is zero, and gives the one that the app has then.
    /// The answer must not leave before the journal is stored.
    pub(crate) fn keep_app(&mut self, request: &AppLifetime, now: Instant) -> Poll<Result<u64>> {
        let (app, wanted) = (App::new(&request.app)?, Duration::from_millis(request.millis));
        let before = self.lifetimes.0.get(&app).map(|(lifetime, _)| *lifetime);
        if wanted.is_zero() {
            return Poll::Ready(Ok(before.unwrap_or_default().as_millis() as u64));
        } else if before.is_none() && !self.ready {
            return Poll::Pending;
        } else if before.is_none()
            && (self.directory.list(&app, "", "").next().is_some() || self.shuffles.has_any(&app))
        {
            let why = format!("app {app:?} has blocks or shuffles that were not meant to expire");
            return Poll::Ready(Err(ErrorKind::Conflict.because(why)));
        } else if before != Some(wanted) {
            self.record(entry(&app, wanted));
        }
        Poll::Ready(self.lifetimes.insert(request, now).map(|()| request.millis))
    }

    pub(super) fn expire_apps(&mut self, now: Instant, paused: bool) {
        let is_suspended = paused
            || !self.workers_ready
            || !self.is_directory_trusted()
            || !self.roster.members.values().any(|member| member.peer.ready);
        let Lifetimes(lifetimes) = &mut self.lifetimes;
        if is_suspended {
            lifetimes.values_mut().for_each(|(_, renewed)| *renewed = now);
        }
        let expired =
            lifetimes.iter().filter(|(_, (lifetime, renewed))| now - *renewed > *lifetime);
        for app in Vec::from_iter(expired.map(|(app, _)| app.clone())) {
            let (_, blocks) = self.remove_below(Selector::App(app.clone()), None);
            let what =
                format!("has not been heard of in time, and its {blocks} blocks are removed");
            tracing::info!("app {app:?} {what}");
            self.note(
                IncidentKind::Expired,
                "",
                Some(Selector::App(app)),
                format!("the app {what}"),
            );
        }
    }
}
