-- One model a line. Each must be incremental, and equal a fresh run after every change.
select id, g, v + 1 as w from t.a where v > 0
select * from t.c
select k, g from t.a union all select v, g from t.c
select k, g from t.a union select k, g from t.c
select k, g from t.a intersect select k, g from t.c
select k, g from t.c except select k, g from t.b
select distinct g, tags from t.c
select a.id, a.v, b.g from t.a a join t.b b on a.k = b.id
select a.id, a.v, b.g from t.a a left join t.b b on a.k = b.id
select a.g, c.v from t.a a right join t.c c on a.k = c.k and a.v < c.v
select a.id, c.g, c.v from t.a a full join t.c c on a.k = c.k and a.g = c.g
select a.v, c.g from t.a a join t.c c on a.k is not distinct from c.k
select x.id, y.id as other from t.a x join t.a y on x.k = y.v
select a.id, b.id as other from t.a a join t.b b on lower(a.g) = lower(b.g) and a.v + 1 = b.v
select a.id, b.id as other from t.a a join t.b b on a.f = b.f
select a.id, b.id as other from t.a a left join t.b b on a.v between b.k and b.v
select a.id, c.g from t.a a cross join t.c c where c.v > 3
select a.id, b.g, c.v from t.a a left join t.b b on a.k = b.id left join t.c c on b.v = c.k
select a.id, b.g, c.v from t.a a full join t.b b on a.k = b.k full join t.c c on b.v = c.k
select id from t.a a where exists (select 1 from t.c c where c.k = a.k and c.v <> a.v)
select id from t.a a where not exists (select 1 from t.c c where c.k = a.k)
select id from t.a a where v > 3 or exists (select 1 from t.b b where b.k = a.k)
select id from t.a where v in (select v from t.c where g = 'a')
select id from t.a where v not in (select v from t.c where g = 'a')
select id from t.a where v > (select avg(v) from t.b)
select id, (select count(*) from t.c c where c.k = a.k) as n from t.a a
select id, v, (select max(v) from t.c) as top from t.a
select count(*) as n from t.c
select count(v) as n, sum(v) as s, avg(v) as m, min(v) as lo, max(g) as hi from t.a
select k, g, count(*) as n, sum(d) as s, avg(d) as m, min(ts) as lo, max(d) as hi from t.c group by k, g
select g, sum(f) as s, avg(f) as m, max(f + 1) as hi from t.a group by g
select f, count(*) as n, count(distinct f) as kinds from t.c group by f
select k, count(distinct g) as a, count(distinct v) as b, sum(distinct v) as c, avg(distinct d) as e, sum(v) as s from t.c group by k
select count(distinct k) as n, max(distinct v) as hi from t.c
select k, sum(v) filter (where g = 'a') as s, count(*) filter (where v > 1) as n from t.a group by k
select cast(ts as date) as day, max(v) as hi from t.a group by 1 having count(*) > 1
select b.g, sum(a.d) as s, count(distinct a.v) as n, max(a.v) as hi from t.a a left join t.b b on a.k = b.id group by b.g
select n, count(*) as groups, max(s) as hi from (select k, count(*) as n, sum(v) as s from t.c group by k) group by n
with totals as (select k, sum(v) as s from t.a group by k) select k from totals where s = (select max(s) from totals)
select k, g, sum(v) as s, grouping(g) as level from t.c group by rollup (k, g)
select k, g, max(v) as hi from t.a group by cube (k, g)
select k, median(v) as m, bool_and(v > 0) as all_positive, bit_or(v) as bits from t.a group by k
select upper(g) as name, array_agg(v) as vs, string_agg(g, ',' order by k) as gs from t.c group by 1
select first_value(v order by k) as first, last_value(g order by k) as last from t.c
select distinct on (k) k, g, v from t.c order by k, v desc
select distinct on (f, lower(g)) id, v + 1 as next from t.a
select distinct on (g) * from t.c order by g desc, ts limit 2
select g, bool_and(v > 0) as every, bool_or(k = 2) as some from t.c group by g
select id, row_number() over (partition by k order by v) as n, rank() over (partition by k order by v) as r from t.a
select g, v, sum(v) over (partition by g order by k) as running, lag(v) over (partition by g order by k) as previous from t.c
select id, avg(d) over (partition by k % 2 order by v rows between 1 preceding and 1 following) as moving from t.a
select id, sum(f) over () as total, ntile(3) over (order by v) as part, count(*) over (partition by g) as n from t.a
select id, sum(opens) over (partition by k order by v) as visit from (select id, k, v, case when v <= lag(v) over (partition by k order by v) + 1 then 0 else 1 end as opens from t.a)
select n, max(n) over (partition by own) as most from (select count(v) over (partition by g order by k) as n, g as own from t.c)
select id, lead(g, 2, 'none') over w as g, lag(v, -1, 7) over w as v, lag(v) ignore nulls over (order by id) as known from t.a window w as (partition by k order by ts desc)
select k, g, v from t.c qualify row_number() over (partition by k order by v desc) = 1
select * from (select id, k, v, rank() over (partition by g order by v) as r from t.a) where r <= 2
select v from (select v, dense_rank() over (partition by lower(g) order by v) as r from t.c) where r < 3
select g, v from t.c order by v desc limit 3
select g from t.c limit 4
select id from t.a order by k limit 2 offset 2
select k, sum(v) as s from t.a group by k order by s desc limit 2
select id, unnest(tags) as tag from t.a
select x.tag, b.g from (select k, unnest(tags) as tag from t.c) x join t.b b on x.k = b.id
select tumble(ts, interval '12 hours') as start, count(*) as n from t.a group by 1
select start, sum(v) as s from (select v, unnest(hop(ts, interval '6 hours', interval '1 day')) as start from t.a) group by start
select id from t.a where cast(ts as date) >= current_date
select a.id, names.name from t.a a join (values (1, 'one'), (2, 'two')) as names(k, name) on a.k = names.k
select n, count(a.id) as found from generate_series(0, 3) as numbers(n) left join t.a a on a.v = n group by n
select 1 as one
select p.k, count(*) as n from v.positive p join t.c c on p.k = c.k group by p.k
select id, named_struct('g', g, 'when', ts) as detail, map(['v'], [v]) as named, ts - ts as gap from t.a
select named_struct('g', g, 'when', ts) as detail, map(['v'], [v]) as named, v > 1 as big from t.c
-- A fresh run joins these in another order than the rules do.
select a.id, b.g, c.v from t.a, t.b, t.c where a.k = b.id and b.k = c.k and a.v + c.v = b.v and c.g <> 'a'
select a.id, x.g from t.a join t.b on a.k = b.k join t.c on c.v = b.v and c.k < a.v join t.a x on x.id = c.k where x.g = 'a'
select a.id, b.v from t.a join t.b on a.k = b.k where b.v in (select v from t.c where g = 'a') and not exists (select 1 from t.c where c.k = a.v and c.v <> b.v)
select count(*) as n from t.a cross join t.b join t.c on a.g = c.g left join t.b y on y.id = c.k
