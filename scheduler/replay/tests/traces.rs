//! Trace files, clean and as people save them.

use std::io::Write;

use fairq_common::protocol::{Card, Offer};
use fairq_common::spec;
use fairq_common::units::GIB;
use fairq_replay::openb::{self, Nodes, Pods};
use fairq_replay::swf::{LoadFactor, Trace};
use fairq_replay::{Stage, Waits};

const SWF: &str = "; MaxProcs: 4\n\
    1 0 -1 100 4 -1 -1 4 200 -1 1 7\n\
    2 10 -1 900 2 -1 -1 -1 50 -1 1 8\n\
    3 20 -1 0 1 -1 -1 1 50 -1 1 8\n\
    4 30 -1 10 9 -1 -1 9 50 -1 1 8\n";
const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\nn0,8000,1000,2,T4\nn1,8000,1000,2,P100\n";
const PODS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np0,1000,10,1,500,T4|A10\n";

#[test]
fn an_swf_log_drops_what_cannot_run_and_cuts_runs_at_their_limit() {
    let trace = Trace::parse(SWF.as_bytes(), None).unwrap();
    let visits = trace.replay(trace.stage(Default::default()).unwrap(), true);
    let times = trace
        .jobs
        .iter()
        .zip(visits)
        .map(|(job, visit)| (job.submit_ms, visit.started_at.unwrap(), visit.ended_at.unwrap()));
    assert_eq!(Waits::of(times), Waits { jobs: 2, mean_wait: 45.0, mean_bounded_slowdown: 1.9, longest_wait: 90.0 });
    assert_eq!(trace.dropped, 2);
}

#[test]
fn a_load_factor_scales_the_submit_times_down_to_whole_seconds() {
    let mut trace = Trace::parse(SWF.as_bytes(), None).unwrap();
    trace.scale_arrivals("0.85".parse().unwrap());
    assert_eq!(
        Vec::from_iter(trace.jobs.iter().map(|job| (job.submit_ms, job.run_ms))),
        [(0, 100_000), (8000, 50_000)]
    );
    for bad in ["0", "-1", "85", "85%", "0,85", "nan", "inf", ""] {
        assert!(bad.parse::<LoadFactor>().unwrap_err().contains("from 0.01 to 10"), "{bad}");
    }
}

#[test]
fn gzipped_and_windows_files_read_like_clean_ones() {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(format!("\u{feff}{}", SWF.replace('\n', "\r\n")).as_bytes()).unwrap();
    assert_eq!(Trace::parse(&packed.finish().unwrap(), None), Trace::parse(SWF.as_bytes(), None));
    let from_a_spreadsheet = format!(
        "\u{feff}Our nodes\r\n\r\n{}",
        NODES.replace(',', ";").replace("8000", "\"8000\"").replace("1000", "1.0000E+03").replace("gpu", "GPU")
    );
    assert_eq!(Nodes::parse(from_a_spreadsheet.as_bytes()).unwrap(), Nodes::parse(NODES.as_bytes()).unwrap());
}

#[test]
fn a_bad_trace_is_refused_with_its_line_and_field() {
    let swf = |text: &str| Trace::parse(text.as_bytes(), None).unwrap_err();
    assert_eq!(swf(&SWF.replace("900", "soon")), "line 3: field 4, the run time, is \"soon\", which is not a number");
    assert!(swf(&SWF.replace("MaxProcs", "Note")).contains("MaxProcs"));
    let pods = |text: &str| Pods::parse(text.as_bytes()).unwrap_err();
    assert_eq!(
        pods(&PODS.replace("500", "1500")),
        "line 2: gpu_milli is \"1500\", which is not a whole number from 0 to 1000"
    );
    assert!(pods(NODES).contains("num_gpu"));
    let nodes = |text: &str| Nodes::parse(text.as_bytes()).unwrap_err();
    assert!(nodes(&NODES.replace("n1", "")).starts_with("line 3: sn "));
    assert!(nodes(&format!("{NODES}Total,16000,2000,4,")).starts_with("line 4: it looks like a row of totals"));
}

#[test]
fn pods_are_packed_only_on_the_models_that_they_allow() {
    let (nodes, pods) = (Nodes::parse(NODES.as_bytes()).unwrap(), Pods::parse(PODS.as_bytes()).unwrap());
    let packing = openb::replay(&nodes, &pods, 1, Default::default()).unwrap();
    assert_eq!((packing.pods, packing.placed, packing.allocated_at_130), (10, 4, 50.0));
}

#[test]
fn work_that_takes_any_model_keeps_off_a_rare_one_that_others_need() {
    let mut stage = Stage::new(Default::default(), 0);
    for (name, cards) in [("T4", 1), ("A100", 7)] {
        let card =
            |index| Card { uuid: format!("{name}/{index}"), index, model: name.into(), memory: GIB, ..Card::default() };
        let offer = Offer { cpus: 64_000, memory: GIB, cards: (0..cards).map(card).collect(), ..Offer::default() };
        stage.add_worker(name, offer).unwrap();
    }
    let mut offer = |fields: &str| {
        let text = format!(r#"{{"command": "work", "gpus": 1{fields}}}"#);
        stage.offer(spec::parse(text.as_bytes()).unwrap().jobs.remove(0).0).unwrap()
    };
    // Twice as many ask for the common model, which has seven times the cards.
    for model in ["T4", "A100", "A100"].repeat(10) {
        assert!(!offer(&format!(r#", "gpu_model": "{model}", "hosts": "elsewhere""#)));
    }
    assert!(offer("") && offer(r#", "gpu_model": "T4""#));
}
