use std::collections::HashMap;

/// Numbers for the `labels` of shanks or kinds: their values if all are u32, otherwise their order of appearance.
pub(crate) fn convert_labels(labels: &[String]) -> Vec<u32> {
    let parse_u32 = |label: &String| label.parse::<f64>().ok().filter(|&x| x == f64::from(x as u32)).map(|x| x as u32);
    labels.iter().map(parse_u32).collect::<Option<_>>().unwrap_or_else(|| {
        let mut numbers = HashMap::new();
        let assign_number = |label| {
            let next_number = numbers.len() as u32;
            *numbers.entry(label).or_insert(next_number)
        };
        labels.iter().map(assign_number).collect()
    })
}
