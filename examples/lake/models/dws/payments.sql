/*---
description: Payments by their present status, and how many of them have been delivered
---*/
select
    p.status,
    count(*) as payments,
    sum(p.amount) as amount,
    count(*) filter (where s.stage = 'DELIVERED') as delivered
from ods.payments p
left join ods.shipments s on p.payment_id = s.payment_id
group by p.status
