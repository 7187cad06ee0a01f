//! The snapshot of a cluster that is too large for one page.

use fairq_common::json::to_bytes;
use fairq_common::limits;
use serde_json::json;

#[allow(dead_code, reason = "the other tests use the rest")]
mod common;

#[test]
fn each_worker_and_job_is_on_one_page_and_the_first_has_a_thousand_workers() {
    let mut stage = common::stage("", &[(8, 8); 4000]);
    assert!(stage.offer(common::job(0, 10, json!({})).spec).unwrap());
    let mut pages = vec![stage.query().snapshot(None, 10).unwrap()];
    while let Some(next) = &pages.last().unwrap().next {
        pages.push(stage.query().snapshot(Some(next), 10).unwrap());
    }
    let names = Vec::from_iter(pages.iter().flat_map(|page| &page.workers).map(|worker| &worker.name));
    assert!(names.len() == 4000 && names.is_sorted_by(|a, b| a < b));
    assert!(pages.len() > 2 && pages[0].workers.len() >= 1000);
    assert!(pages.iter().all(|page| to_bytes(page).len() < limits::PAGE_BYTES * 11 / 10));
    assert_eq!(pages.iter().map(|page| page.jobs.len()).sum::<usize>(), 1);
    assert!(stage.query().snapshot(Some("x"), 10).is_err());
}
