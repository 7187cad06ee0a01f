use askama::Template;
use axum::Extension;
use fairq_common::view::User;

use super::chart::{Chart, Series};
use super::{Page, PageResult, Visit, slice};
use crate::cache::{Range, Sample};
use crate::text::{Amount, Moment, percent};

/// This many users have a chart: those with the most usage.
const CHARTS: usize = 8;

#[derive(Template)]
#[template(path = "users.html")]
struct Users<'a> {
    visit: &'a Visit,
    /// Each user with their turn, from 1.
    rows: Vec<(usize, &'a User)>,
    next: Option<String>,
    charted: Vec<&'a User>,
    range: Range,
    all_usage: f64,
    has_budgets: bool,
    /// The largest share or part of the usage, which fills a bar.
    scale: f64,
}

pub(super) async fn list(Extension(visit): Extension<Visit>) -> PageResult {
    let (totals, search) = (&visit.totals, visit.params.search.trim().to_lowercase());
    let is_wanted =
        |user: &User| user.group.iter().chain([&user.name]).any(|name| name.to_lowercase().contains(&search));
    let (rows, next) =
        slice((1..).zip(&totals.users).filter(|(_, user)| is_wanted(user)).collect(), &visit.params.cursor);
    let charted = totals.users_by_usage().into_iter().filter(|user| user.usage > 0.0 && is_wanted(user));
    let all_usage = totals.all_usage().max(f64::MIN_POSITIVE);
    let users = Users {
        visit: &visit,
        rows,
        next,
        charted: charted.take(CHARTS).collect(),
        range: visit.app.cache.history(&visit.params.range),
        all_usage,
        has_budgets: totals.users.iter().any(|user| !user.budgets.is_empty()),
        scale: totals.users.iter().map(|user| user.share.max(user.usage / all_usage)).fold(0.0, f64::max),
    };
    Ok(Page::new("Users", &users))
}

impl Users<'_> {
    fn part(&self, user: &User) -> f64 {
        user.usage / self.all_usage
    }

    /// Where the bar of usage ends, and where the mark of the share is.
    fn marks(&self, user: &User) -> [f64; 2] {
        [self.part(user), user.share].map(|ratio| percent(ratio, self.scale))
    }

    fn hours(&self, user: &User) -> f64 {
        user.usage / 3600.0
    }

    fn chart(&self, user: &User) -> Chart {
        let find =
            |at: &Sample| at.users.iter().find(|(name, ..)| *name == user.name).map(|(_, used, due)| (*used, *due));
        let series = [
            Series { label: "usage", class: self.visit.colour(&user.name), value: &|at| Some(find(at)?.0) },
            Series { label: "share", class: "third", value: &|at| Some(find(at)?.1) },
        ];
        Chart::new(&self.range, &series, (self.scale * 100.0).clamp(1.0, 100.0), "%")
    }
}
