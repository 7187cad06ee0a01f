use super::Rig;
use crate::web::page_with;

#[test]
fn the_map_and_the_metrics_show_readings_outsiders_and_faults() {
    let rig = Rig::new(&[8, 8, 8], "");
    rig.start_worker("auto");
    rig.set("1.lost", 1);
    rig.write(format!("gpus/2.process.{}", std::process::id()), "4096 75");

    let http = rig.scheduler.http();
    for text in ["card 1 is withdrawn", r#"class="card fault" title"#, r#"class="outside" style="height:50%""#] {
        page_with(&http, "/", text);
    }
    page_with(&http, "/workers/w1", "75% · 4GiB");
    for line in ["\nfairq_gpus_used 0.75\n", "\nfairq_gpus_withdrawn 1.0\n", "\nfairq_gpus_outside 1.0\n"] {
        page_with(&http, "/metrics", line);
    }
}
